"""A model repository in Triton's layout: `MODEL/config.pbtxt` and `MODEL/VERSION/model.onnx`."""

import hashlib
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from npu.errors import InputError, ModelError, quoted
from npu.hardware.settings_file import read_text, with_plain_spaces
from npu.runtime.file_kinds import LFS_POINTER, is_lfs_pointer
from npu.runtime.node_lists import MAX_LIST_BYTES
from npu.runtime.paths import stays_inside
from serving.errors import IncompleteModelError, UnknownModelError
from serving.repository import config
from serving.repository.config_file import ConfigFile
from serving.repository.spec import ModelSpec, Source

_CONFIG_FILE = "config.pbtxt"
_ONNX_FILE = "model.onnx"
_MODEL_FILES = (_ONNX_FILE, "model.stcm")
_VERSION = re.compile("[1-9][0-9]{0,17}")  # The protocol's versions are 64-bit numbers.


class Repository:
    """Each call looks at the folder afresh. No model file is opened."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.names()

    def names(self) -> list[str]:
        try:
            return sorted(path.name for path in self.root.iterdir() if self._is_model(path.name))
        except OSError as error:
            raise ModelError(
                f"cannot read the model repository {self.root}: {error.strerror}; "
                "expected a folder with a folder for each model"
            ) from error

    def read(self, name: str, config_json: str | None = None) -> ModelSpec:
        """What to serve under `name`. `config_json` takes the place of its config.pbtxt."""
        if not self._is_model(name):
            raise UnknownModelError(f"the repository has no model {quoted(name)}")
        try:
            return _read_model(self.root / name, config_json)
        except OSError as error:
            raise ModelError(f"cannot read {error.filename or name}: {error.strerror}") from error

    def _is_model(self, name: str) -> bool:
        # Every ext4 volume has a lost+found at its root.
        if not re.fullmatch(r"[^./][^/]*", name) or not name.isprintable() or name == "lost+found":
            return False
        # Unlike Path.is_dir, this is false of a name that is too long, rather than an error.
        return stays_inside(self.root, name) and os.path.isdir(self.root / name)  # noqa: PTH112


def _read_model(folder: Path, config_json: str | None) -> ModelSpec:
    if config_json is not None:
        file = ConfigFile.from_json(f"the configuration of {quoted(folder.name)}", config_json)
    elif os.path.lexists(folder / _CONFIG_FILE):
        text = with_plain_spaces(_read_text(folder, _CONFIG_FILE))
        file = ConfigFile.from_pbtxt(str(folder / _CONFIG_FILE), text)
    else:
        return ModelSpec(folder.name, _versions(folder, ConfigFile("", "")))
    settings = config.model_config(file, folder.name, partial(_read_lines, folder))
    versions = _versions(folder, file)
    return ModelSpec(folder.name, versions, settings, config.warnings(file))


def _version_folders(folder: Path) -> list[Path]:
    """A link to nothing is a broken version. Skipping it would serve an older one in its place."""
    return [x for x in folder.iterdir() if _VERSION.fullmatch(x.name) and not x.is_file()]


def _versions(folder: Path, file: ConfigFile) -> dict[int, Source]:
    available = sorted(int(path.name) for path in _version_folders(folder))
    if remote := config.remote_source(file):
        if available:
            cause = 'expected a "source" or version folders, got both; remove one'
            raise file.error(cause, "parameters", "source")
        return dict.fromkeys(config.served_versions(file, [1]), remote)
    if not available:
        raise IncompleteModelError(
            f"{folder} has no versions: expected a file such as 1/model.onnx in it"
        )
    named = file.fields.default_model_filename
    return {
        version: _source(_inside(folder, str(version)), (named,) if named else _MODEL_FILES)
        for version in config.served_versions(file, available)
    }


def _source(version_folder: Path, file_names: tuple[str, ...]) -> Source:
    present = [name for name in file_names if os.path.lexists(_inside(version_folder, name))]
    if len(present) > 1:
        raise ModelError(
            f"{version_folder} has both {' and '.join(map(quoted, present))}; remove one, or "
            f"choose one with default_model_filename in {_CONFIG_FILE}"
        )
    if present and (version_folder / present[0]).is_dir():
        present = [f"{present[0]}/{_ONNX_FILE}"]  # Triton's layout for a model of several files.
    if present and (path := _inside(version_folder, present[0])).is_file():
        return Source(str(path), stamp=_stamp(version_folder, path))
    expected = " or ".join(map(quoted, present or file_names))
    raise IncompleteModelError(f"{version_folder} has no file {expected}")


def _stamp(version_folder: Path, model_file: Path) -> str:
    """Any file may be external data, but hidden ones are a file manager's or a copy in progress.

    The inode and ctime show a copy that keeps its mtime.
    """
    stamp = hashlib.sha256()
    for path in sorted({model_file, *version_folder.rglob("[!.]*")}):
        with suppress(OSError):  # A link to nothing, or a file that has just been removed.
            status = path.stat()
            facts = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            stamp.update(repr(facts).encode())
    return stamp.hexdigest()


def _read_lines(folder: Path, name: str) -> tuple[str, ...]:
    """Only ASCII blanks are stripped: any other kind of space is part of a label."""
    text = _read_text(folder, name).rstrip(" \t\n")
    return tuple(line.strip(" \t") for line in text.split("\n")) if text else ()


def _read_text(folder: Path, name: str) -> str:
    path = _inside(folder, name)
    if not path.is_file():
        raise IncompleteModelError(f"{folder} has no file {quoted(name)}")
    try:
        text = read_text(path, MAX_LIST_BYTES)
    except InputError as error:
        raise ModelError(str(error)) from error
    if is_lfs_pointer(text.encode()):
        raise IncompleteModelError(f"{path} is {LFS_POINTER}")
    return text


def _inside(folder: Path, name: str) -> Path:
    if not stays_inside(folder, name):
        raise ModelError(f"{quoted(name)} leads outside its folder, {folder}")
    return folder / name
