"""Models on the Hugging Face Hub. Its client is imported on first use, and shows progress."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from npu.errors import ModelError, NpuError, StorageError
from npu.folders import can_write, private_temporary_dir
from npu.sources.access import DEFAULT_REVISION, Access, blaming, split_revision

SCHEME = "hf://"
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")


class _NotFoundError(ModelError):
    """The Hub says that there is no such file."""


class _NotCachedError(ModelError):
    """The Hub cannot say, and the cache has no such file."""


@dataclass(frozen=True)
class HubFile:
    """`revision` is a branch, a tag or a commit. `name` is empty if the source names no file."""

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


def fetch(source: str, access: Access) -> Path:
    wanted = HubFile.parse(source)
    with _keeping_the_cached_revision(wanted):
        file, path = _first_of(wanted)
        return _with_external_data(file, path, access)


def _first_of(wanted: HubFile) -> tuple[HubFile, Path]:
    """The second of the usual files may be another model, so a passing failure never fetches it."""
    failures: list[ModelError] = []
    for name in (wanted.name,) if wanted.name else _USUAL_FILES:
        file = replace(wanted, name=name)
        offline = any(isinstance(each, _NotCachedError) for each in failures)
        try:
            return file, _download(file, offline=offline)
        except (_NotFoundError, _NotCachedError) as failure:
            if offline:
                raise ModelError(str(failures[0])) from failures[0]
            failures.append(failure)
    advice = "" if wanted.name else f"; name another file as {wanted}path/file.onnx"
    raise ModelError("; ".join(map(str, failures)) + advice)


@contextmanager
def _keeping_the_cached_revision(file: HubFile) -> Iterator[None]:
    """The client points a branch at a new commit before it has that commit's files.

    After a failed download, the model that was cached would no longer be found offline.
    """
    from huggingface_hub import constants

    folder = _writable(constants.HF_HUB_CACHE) / f"models--{file.repository.replace('/', '--')}"
    reference, commit = folder / "refs" / file.revision, b""
    with suppress(OSError, ValueError):
        commit = reference.read_bytes()
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if commit and reference.read_bytes() != commit:
                reference.write_bytes(commit)  # In place: a full disk has no room for a copy.
        raise


def _with_external_data(file: HubFile, cached: Path, access: Access) -> Path:
    """The model's file in a folder that also holds the weights that it keeps in other files."""
    from huggingface_hub import constants

    from npu.sources.external_data import external_files

    with blaming(str(file)):
        locations = external_files(cached)
    if not locations:
        return cached
    # The Hub's cache is made of links, which lead outside the model's folder. Each commit has a
    # folder of its own, so that no graph ever meets the weights of another.
    commit = cached.parents[len(Path(file.name).parts) - 1].name
    folder = _writable(constants.HF_ASSETS_CACHE) / "stream-npu" / file.repository / commit
    for location in locations:
        beside = replace(file, name=(Path(file.name).parent / location).as_posix())
        access.check(str(beside))
        _download(beside, folder, commit)
    return _download(file, folder, commit)


def _download(
    file: HubFile, folder: Path | None = None, commit: str | None = None, offline: bool = False
) -> Path:
    """One file of a repository. The Hub's client retries, and falls back on its cache."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    cache = _writable(constants.HF_HUB_CACHE)
    try:
        # An image may come with its models in a cache that cannot be written to.
        is_frozen = folder is None and not can_write(Path(constants.HF_HUB_CACHE))
        if is_frozen:
            found = try_to_load_from_cache(file.repository, file.name, revision=file.revision)
            if isinstance(found, str):
                return Path(found)
        if not can_write(Path(constants.HF_XET_CACHE)):  # Its native transport reads only this.
            os.environ["HF_XET_CACHE"] = str(_writable(constants.HF_XET_CACHE))
        path = hf_hub_download(
            file.repository,
            file.name,
            revision=commit or file.revision,
            cache_dir=cache,
            local_dir=folder,
            local_files_only=offline,
        )
    except Exception as error:  # Its errors and those of its transports have no common base.
        kind, reason = _explained(error, folder or cache)
        raise kind(f"cannot get {file}: {reason}") from error
    return Path(path)


def _writable(usual: str) -> Path:
    """One of the Hub's folders or, where the home is read-only, a temporary one for it."""
    folder = Path(usual)
    if can_write(folder):
        return folder
    return private_temporary_dir(os.environ, "downloaded") / folder.name


def _explained(error: Exception, folder: Path) -> tuple[type[NpuError], str]:
    from huggingface_hub import errors

    is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
    cause = error.__cause__ if is_uncached else error
    kind = _NotCachedError if is_uncached else ModelError
    if isinstance(cause, errors.GatedRepoError):
        return kind, "it is gated; ask for access on its page, and put your token in HF_TOKEN"
    if isinstance(cause, errors.RevisionNotFoundError):
        return kind, "the repository has no such branch, tag or commit"
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status in (401, 403) or isinstance(cause, errors.RepositoryNotFoundError):
            return kind, "no such repository, or it needs a token in HF_TOKEN"
        if status == 404:
            return _NotFoundError, "not found"
        if status == 429:
            return kind, "the Hub limits this caller's rate; try later, or set HF_TOKEN"
        return kind, f"the Hub answered with status {status}"
    if isinstance(cause, errors.FileMetadataError):
        return kind, "what answered is not the Hub; check HF_ENDPOINT and any proxy"
    if is_uncached:
        return kind, "it is not cached and the Hub cannot be reached"
    # The native transport has only the words of the system's error.
    for reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        if reason in str(error):
            return StorageError, f"cannot write to {folder}: {reason}"
    return kind, str(error)
