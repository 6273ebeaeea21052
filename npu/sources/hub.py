"""Files on the Hugging Face Hub. Its client is imported on first use, and shows progress."""

import errno
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from npu.errors import ModelError, NpuError, StorageError
from npu.folders import can_write, private_temporary_dir
from npu.forks import fork_safe
from npu.sources.addresses import DEFAULT_REVISION, split_revision
from npu.sources.transfers import (
    Allowance,
    SourceDownError,
    is_down_status,
    is_network_failure,
)

SCHEME = "hf://"
_COMMIT = re.compile("[0-9a-f]{40}")
_XET_VARIABLE = "HF_XET_CACHE"
_ENVIRONMENT_LOCK = fork_safe(threading.Lock())


class NotFoundError(SourceDownError):
    """The Hub says that there is no such file."""


class NotCachedError(SourceDownError):
    """The Hub cannot be reached, and the cache has no such file."""


class _Plan(NamedTuple):
    download_bytes: int | None  # None if the cache has the file.
    offline: bool


@dataclass(frozen=True)
class HubFile:
    """`revision` is a branch, a tag or a commit. `name` is of a file or folder, or is empty."""

    repository: str
    revision: str
    name: str

    @classmethod
    def parse(cls, source: str) -> "HubFile":
        address, revision = split_revision(source)
        revision = DEFAULT_REVISION if revision is None else revision
        parts = address.removeprefix(SCHEME).rstrip("/").split("/")
        if len(parts) < 2 or not {"", ".."}.isdisjoint([*parts, *revision.split("/")]):
            raise ModelError(f"{source}: expected hf://owner/repo[@revision][/path/file.onnx]")
        return cls("/".join(parts[:2]), revision, "/".join(parts[2:]))

    def __str__(self) -> str:
        at = "" if self.revision == DEFAULT_REVISION else f"@{quote(self.revision, safe='')}"
        return f"{SCHEME}{self.repository}{at}/{self.name}"


def is_offline() -> bool:
    """Whether the user has told the client to use only its cache."""
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def is_known_absent(file: HubFile, commit: str) -> bool:
    """Whether the cache remembers that the Hub said so. A commit never changes."""
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    return try_to_load_from_cache(file.repository, file.name, revision=commit) is _CACHED_NO_EXIST


def is_cached(file: HubFile, commit: str = "") -> bool:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(file.repository, file.name, revision=commit or file.revision)
    return isinstance(found, str)


def check_reachable(file: HubFile, commit: str = "") -> None:
    """Raises NotCachedError if one request finds the Hub down. A download would go on retrying."""
    from huggingface_hub import constants, errors

    try:
        _ask_hub(file, commit or file.revision)
    except Exception as error:  # Any other failure is for the download to report.
        kind, reason = _explained(error, Path(constants.HF_HUB_CACHE))
        if kind is SourceDownError and not isinstance(error, errors.RevisionNotFoundError):
            raise NotCachedError(f"cannot get {file}: {reason}") from error


def download(
    file: HubFile,
    allowance: Allowance,
    commit: str = "",
    offline: bool = False,
    use_read_only: bool = True,
) -> Path:
    """One file of a repository. The Hub's client retries, resumes, and falls back on its cache."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    revision, cache = commit or file.revision, Path(constants.HF_HUB_CACHE)
    try:
        if allowance.limits.revalidates and not constants.HF_HUB_OFFLINE:
            _ask_hub(file, revision, allowance.limits.read_timeout_s)
        if not can_write(cache):  # An image may come with its models in a read-only cache.
            found = try_to_load_from_cache(file.repository, file.name, revision=revision)
            if use_read_only and isinstance(found, str):
                return Path(found)
            cache = private_temporary_dir("downloaded") / "hub"
        plan = _planned(file, revision, cache, offline)
        if plan.download_bytes is not None:
            allowance.check(plan.download_bytes)
            allowance.spent_bytes += plan.download_bytes
        with _writable_xet_cache():
            path = hf_hub_download(
                file.repository,
                file.name,
                revision=revision,
                cache_dir=cache,
                local_files_only=plan.offline,
            )
    except ModelError as error:
        raise type(error)(f"{file}: {error}") from error
    except Exception as error:  # Its errors and those of its transports have no common base.
        kind, reason = _explained(error, cache)
        raise kind(f"cannot get {file}: {reason}") from error
    return Path(path)


def _planned(file: HubFile, revision: str, cache: Path, offline: bool) -> _Plan:
    from huggingface_hub import __version__, constants, hf_hub_download

    if __version__.startswith("0."):
        return _planned_by_asking(file, revision, cache, offline or constants.HF_HUB_OFFLINE)
    found = hf_hub_download(
        file.repository,
        file.name,
        revision=revision,
        cache_dir=cache,
        local_files_only=offline,
        dry_run=True,
    )
    return _Plan((found.file_size or 0) if found.will_download else None, offline)


def _planned_by_asking(file: HubFile, revision: str, cache: Path, offline: bool) -> _Plan:
    """The client has no dry run before its version 1, and optimum-onnx needs such a client."""
    from huggingface_hub import errors, try_to_load_from_cache

    def has_file(at: str | None) -> bool:
        return isinstance(try_to_load_from_cache(file.repository, file.name, cache, at), str)

    if offline or (_COMMIT.fullmatch(revision) and has_file(revision)):
        return _Plan(None, offline=True)
    try:
        commit, size_bytes = _ask_hub(file, revision)
    except errors.EntryNotFoundError:
        if not _COMMIT.fullmatch(revision):
            raise
        return _Plan(None, offline=False)  # The client will fail too, and remember the absence.
    except errors.RevisionNotFoundError:
        raise
    except OSError as error:  # The base of all its transport's errors.
        if not has_file(revision):
            raise errors.LocalEntryNotFoundError(str(error)) from error
        return _Plan(None, offline=True)  # If it asked again, a download could escape the limits.
    return _Plan(None if has_file(commit) else size_bytes, offline=False)


def _ask_hub(file: HubFile, revision: str, timeout_s: float | None = None) -> tuple[str, int]:
    """The file's commit and size, by one request.

    A download would retry for minutes, and hide a refusal behind its cache.
    """
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    address = hf_hub_url(file.repository, file.name, revision=revision)
    found = get_hf_file_metadata(address, timeout=timeout_s or constants.HF_HUB_ETAG_TIMEOUT)
    if found.commit_hash is None:
        raise errors.FileMetadataError(address)
    return found.commit_hash, found.size or 0


@contextmanager
def _writable_xet_cache() -> Iterator[None]:
    """Xet, the Hub's native transport, fails in a read-only home.

    Only an environment variable can give it another folder, so that is set for one download.
    """
    from huggingface_hub import constants

    if can_write(Path(constants.HF_XET_CACHE)):
        yield
        return
    with _ENVIRONMENT_LOCK:
        before = os.environ.get(_XET_VARIABLE)
        os.environ[_XET_VARIABLE] = str(private_temporary_dir("downloaded") / "xet")
        try:
            yield
        finally:
            del os.environ[_XET_VARIABLE]
            if before is not None:
                os.environ[_XET_VARIABLE] = before


def _explained(error: Exception, folder: Path) -> tuple[type[NpuError], str]:
    from huggingface_hub import errors

    is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
    cause = error.__cause__ if is_uncached else error
    down = NotCachedError if is_uncached else SourceDownError
    if isinstance(cause, errors.GatedRepoError):
        return ModelError, "it is gated; ask for access on its page, and put your token in HF_TOKEN"
    if isinstance(cause, errors.RevisionNotFoundError):
        return SourceDownError, "the repository has no such branch, tag or commit"
    # After its retries, an older client raises its transport's error and not its own.
    if status := getattr(getattr(cause, "response", None), "status_code", None):
        # The Hub says of a private repository that it does not exist.
        if status in (401, 403) or isinstance(cause, errors.RepositoryNotFoundError):
            return ModelError, "no such repository, or it needs a token in HF_TOKEN"
        if status == 404:
            return NotFoundError, "not found"
        if status == 429:
            return down, "the Hub limits this caller's rate; try later, or set HF_TOKEN"
        kind = down if is_down_status(status) else ModelError
        return kind, f"the Hub answered with status {status}"
    if isinstance(cause, errors.FileMetadataError):
        return down, "what answered is not the Hub; check HF_ENDPOINT and any proxy"
    if is_uncached:
        return down, "it is not cached and the Hub cannot be reached"
    # Xet's errors have no errno, only its text.
    for reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        if reason in str(error):
            return StorageError, f"cannot write to {folder}: {reason}"
    # Its HTTP client differs between releases. A server that hangs up causes no socket error.
    if is_network_failure(error) or type(error).__name__ == "RemoteProtocolError":
        return down, f"the Hub cannot be reached: {error}"
    return ModelError, str(error)
