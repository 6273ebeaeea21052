"""Turns a source (a path, or an `hf://`, `https://` or `s3://` address) into local files.

Each kind imports its client on first use, so that opening a local file stays quick.
"""

import operator
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from npu.errors import ModelError, StorageError
from npu.progress import working_on
from npu.sources import hub, hub_folder
from npu.sources.addresses import S3_VERSION, naming_source, without_secrets
from npu.sources.bundle import (
    Bundle,
    LocalFolder,
    Selector,
    SettingsSelector,
    name_in_its_model,
    select_usual_file,
    with_settings,
)
from npu.sources.policy import UNRESTRICTED, SourcePolicy
from npu.sources.transfers import DEFAULT_LIMITS, Limits

_DOWNLOAD_SCHEMES = ("https://", "s3://")


@contextmanager
def fetched(
    source: str | os.PathLike[str],
    scratch_dir: Path | None = None,
    policy: SourcePolicy = UNRESTRICTED,
    call: Callable[..., Any] = operator.call,
    limits: Limits = DEFAULT_LIMITS,
    select: Selector = select_usual_file,
    settings: SettingsSelector | None = None,
) -> Iterator[Bundle]:
    """The model's files, on disk. An https:// or s3:// download is deleted on exit.

    `select` picks them if the source is a folder or a repository. That, and any download, is done
    by `call(function, *arguments)`, which may use another process. `settings` picks the files that
    come with an ONNX file, on the Hub or on disk.
    """
    text = os.fspath(source)
    policy.check(text)
    if text.startswith(hub.SCHEME):
        yield call(hub_folder.fetch, text, policy, limits, select, settings)
    elif text.startswith(_DOWNLOAD_SCHEMES):
        from npu.sources.downloads import download_model

        with _scratch_folder(scratch_dir) as folder:
            with naming_source(text), working_on("Downloading the model"):
                path = call(download_model, text, Path(folder), limits, policy)
            yield Bundle.of_file(path)
    elif is_folder(text):
        yield call(partial(_in_folder, select, settings), LocalFolder(Path(text)))
    else:
        bundle = Bundle.of_file(path := _local_file(text))
        root = folder_of_settings(path)
        if settings and policy.allows(str(root)):
            bundle = Bundle(root, str(path.absolute().relative_to(root)))
            bundle = call(partial(with_settings, bundle, settings), LocalFolder(root))
        yield bundle


def folder_of_settings(graph: Path) -> Path:
    whole = graph.absolute()
    return whole.parents[name_in_its_model(whole).count("/")]


def _in_folder(select: Selector, settings: SettingsSelector | None, folder: LocalFolder) -> Bundle:
    return with_settings(select(folder), settings, folder)


def is_remote(source: str) -> bool:
    return source.startswith((hub.SCHEME, *_DOWNLOAD_SCHEMES))


def is_folder(source: str) -> bool:
    with suppress(OSError):  # Whoever opens it reports why that cannot be done.
        return bool(source) and not is_remote(source) and Path(source).is_dir()
    return False


def model_name(source: str | os.PathLike[str]) -> str:
    """What the model is called: the stem of its file, or the name of its folder or repository."""
    text = os.fspath(source)
    if text.startswith(hub.SCHEME):
        return hub.HubFile.parse(text).repository.partition("/")[2]
    if is_folder(text):
        return Path(os.path.normpath(Path(text).absolute())).name  # A link keeps its own name.
    if text.startswith("https://"):
        text = unquote(without_secrets(text))
    return PurePosixPath(text.partition(S3_VERSION)[0]).stem


def _local_file(source: str) -> Path:
    if source.startswith("http://"):
        raise ModelError(f"{without_secrets(source)}: http:// can be tampered with; use https://")
    if "://" in source:
        raise ModelError(
            f"{without_secrets(source)}: unknown kind of source; "
            "give a file, a folder, or an hf://, https:// or s3:// address"
        )
    try:
        Path(source).open("rb").close()
    except OSError as error:
        owner = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", source)
        is_hub_name = owner and not os.path.lexists(owner[1])
        advice = f"; on Hugging Face it would be {hub.SCHEME}{source}" if is_hub_name else ""
        raise ModelError(f"cannot read {source}: {error.strerror}{advice}") from error
    if source.endswith(".safetensors"):
        raise ModelError(f"{source} holds only weights; give its folder, with config.json")
    return Path(source)


def _scratch_folder(parent: Path | None) -> TemporaryDirectory[str]:
    try:
        return TemporaryDirectory(prefix=".stc-", suffix=".partial", dir=parent)
    except OSError as error:
        where = parent or "the temporary directory"
        raise StorageError(f"cannot download to {where}: {error.strerror}") from error
