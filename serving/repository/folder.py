"""A model repository in Triton's layout: `MODEL/config.pbtxt` and `MODEL/VERSION/model.onnx`."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from stat import S_ISDIR

from npu.errors import InputError, ModelError, quoted
from npu.runtime.loading.selection import CHECKPOINT, CONFIG, SHARD_INDEX
from npu.runtime.user_files.node_lists import MAX_LIST_BYTES
from npu.sources.local.lfs import LFS_POINTER, is_lfs_pointer
from npu.sources.local.paths import real_path, stays_inside
from npu.text_files import read_text
from serving.errors import IncompleteModelError, UnknownModelError
from serving.repository import checksums, config, versions
from serving.repository.config_file import ConfigFile
from serving.repository.reporting import written_fields
from serving.repository.settling import Snapshot
from serving.repository.spec import ModelSpec, Source
from serving.repository.tensors import lines_of

_CONFIG_FILE = "config.pbtxt"
_ONNX_FILE = "model.onnx"
_MODEL_FILES = (_ONNX_FILE, "model.stcm")
_BUNDLE_FOLDER = "model"
_VERSION = re.compile("0|[1-9][0-9]{0,17}")  # The protocol's versions are 64-bit numbers.
_NO_SUCH_FOLDER = (errno.ENOENT, errno.ELOOP, errno.ENAMETOOLONG)


class Repository:
    """Each call reads the folder again. No model file is opened, except for a checksum."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()  # So that its paths can be recognised in messages.
        self.names()

    def names(self) -> list[str]:
        try:
            return sorted(path.name for path in self.root.iterdir() if self._is_model(path.name))
        except OSError as error:
            raise ModelError(
                f"cannot read the model repository {self.root}: {error.strerror}; "
                "expected a folder with a folder for each model"
            ) from error

    def read(
        self, name: str, config_json: str | None = None, served: ModelSpec | None = None
    ) -> ModelSpec:
        """What to serve under `name`. `config_json` takes the place of its config.pbtxt.

        `served` is what is served now, whose source `config_json` may name without its secret.
        """
        with self._folder_of(name) as folder:
            if (file := _config_file(folder, config_json)) is None:
                return ModelSpec(name, _versions(folder, ConfigFile("", "")))
            versions.restore_source(file, _known_sources(folder, served))
            settings = config.model_config(
                file, name, partial(_read_lines, folder), partial(_read_bytes, folder)
            )
            sources = _versions(folder, file)
            checksums.verify(file, partial(_file, folder))
            warnings = (*config.warnings(file), *versions.warnings(file, sources))
            return ModelSpec(name, sources, settings, warnings, written=written_fields(file))

    def snapshot(self, name: str, config_json: str | None = None) -> Snapshot:
        """The status of every file that must have settled before the model is read."""
        with self._folder_of(name) as folder:
            return Snapshot.of(_watched_paths(folder, config_json))

    @contextmanager
    def _folder_of(self, name: str) -> Iterator[Path]:
        try:
            if not self._is_model(name):
                raise UnknownModelError(f"the repository has no model {quoted(name)}")
            yield self.root / name
        except OSError as error:
            raise ModelError(f"cannot read {error.filename or name}: {error.strerror}") from error

    def _is_model(self, name: str) -> bool:
        # Every ext4 volume has a lost+found at its root.
        if not re.fullmatch(r"[^./][^/]*", name) or not name.isprintable() or name == "lost+found":
            return False
        try:
            return stays_inside(self.root, name) and S_ISDIR((self.root / name).stat().st_mode)
        except OSError as error:
            return error.errno not in _NO_SUCH_FOLDER  # A failing volume has not lost its models.


def _config_file(folder: Path, config_json: str | None) -> ConfigFile | None:
    if config_json is not None:
        return ConfigFile.from_json(f"the configuration of {quoted(folder.name)}", config_json)
    if not os.path.lexists(folder / _CONFIG_FILE):
        return None
    text = _read_text(folder, _CONFIG_FILE)
    return ConfigFile.from_pbtxt(str(folder / _CONFIG_FILE), text)


def _known_sources(folder: Path, served: ModelSpec | None) -> Iterator[str]:
    yield from (each.location for each in (served.versions.values() if served else ()))
    with suppress(ModelError):  # A load that brings a configuration does not need the file.
        if (file := _config_file(folder, None)) and (source := file.parameter("source")):
            yield source


def _watched_paths(folder: Path, config_json: str | None) -> Iterator[Path]:
    """Hidden files count here: rsync fills one, then renames it to the file that it replaces."""
    yield folder
    yield folder / _CONFIG_FILE
    with suppress(ModelError):  # It may be half-written. If not, `read` reports the error.
        if file := _config_file(folder, config_json):
            names = [*config.named_files(file), *checksums.named_files(file)]
            yield from (_inside(folder, name) for name in names)
    for version_folder in sorted(_version_folders(folder)):
        yield from _tree(version_folder)


def _tree(path: Path) -> Iterator[Path]:
    """A folder comes before it is listed, so that its status shows any file that the list lacks."""
    yield path
    with suppress(OSError):
        for child in sorted(path.iterdir()):
            yield from [child] if child.is_symlink() else _tree(child)


def _version_folders(folder: Path) -> list[Path]:
    """A link to nothing is a broken version. Skipping it would serve an older one in its place."""
    return [x for x in folder.iterdir() if _VERSION.fullmatch(x.name) and not x.is_file()]


def _versions(folder: Path, file: ConfigFile) -> dict[int, Source]:
    available = sorted(int(path.name) for path in _version_folders(folder))
    if remote := versions.remote_source(file):
        if available:
            cause = 'expected a "source" or version folders, got both; remove one'
            raise file.error(cause, "parameters", "source")
        return dict.fromkeys(versions.served(file, [1]), remote)
    if file.is_built_in or file.is_ensemble:
        return {
            version: _settings_folder(_inside(folder, str(version)))
            for version in versions.served(file, available or [1])
        }
    if not available:
        raise IncompleteModelError(
            f"{folder} has no versions: expected a file such as 1/model.onnx in it"
        )
    named = file.fields.default_model_filename
    return {
        version: _source(_inside(folder, str(version)), named)
        for version in versions.served(file, available)
    }


def _settings_folder(version_folder: Path) -> Source:
    """For a model with no graph. It may be missing, since git keeps no empty folder."""
    return Source(
        str(version_folder) if version_folder.is_dir() else "", stamp=_stamp(version_folder)
    )


def _source(version_folder: Path, named: str) -> Source:
    file_names = (named,) if named else _MODEL_FILES
    present = [name for name in file_names if os.path.lexists(_inside(version_folder, name))]
    if not (named or present) and (bundle := _bundle_in(version_folder)):
        return Source(str(bundle), stamp=_stamp(version_folder))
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


def _bundle_in(version_folder: Path) -> Path | None:
    """`1/model.onnx` never generates text, even beside a tokeniser, but `1/model/` may."""
    if any(os.path.lexists(version_folder / name) for name in (CONFIG, CHECKPOINT, SHARD_INDEX)):
        return version_folder
    return folder if (folder := _inside(version_folder, _BUNDLE_FOLDER)).is_dir() else None


def _stamp(version_folder: Path, *model_files: Path) -> str:
    """Any file may be external data, but hidden ones are a file manager's or a copy in progress."""
    files = {x for x in _tree(version_folder) if not x.name.startswith(".") and x.is_file()}
    return hashlib.sha256(repr(Snapshot.of(sorted({*model_files, *files}))).encode()).hexdigest()


def _read_lines(folder: Path, name: str) -> tuple[str, ...]:
    _check_is_not_config(folder, name)
    return lines_of(_read_text(folder, name))


def _read_bytes(folder: Path, name: str, size_bytes: int) -> bytes:
    _check_is_not_config(folder, name)
    with _file(folder, name).open("rb") as file:
        if len(data := file.read(size_bytes + 1)) != size_bytes:
            found_bytes = os.fstat(file.fileno()).st_size
            raise ModelError(f"expected {size_bytes} bytes in {quoted(name)}, got {found_bytes}")
    return data


def _check_is_not_config(folder: Path, name: str) -> None:
    if real_path(_inside(folder, name)) == real_path(folder / _CONFIG_FILE):
        raise ModelError(f"{quoted(name)} is the configuration, which callers may not read")


def _read_text(folder: Path, name: str) -> str:
    path = _file(folder, name)
    try:
        text = read_text(path, MAX_LIST_BYTES)
    except InputError as error:
        raise ModelError(str(error)) from error
    if is_lfs_pointer(text.encode()):
        raise IncompleteModelError(f"{path} is {LFS_POINTER}")
    return text


def _file(folder: Path, name: str) -> Path:
    if not (path := _inside(folder, name)).is_file():
        raise IncompleteModelError(f"{folder} has no file {quoted(name)}")
    return path


def _inside(folder: Path, name: str) -> Path:
    if not stays_inside(folder, name):
        raise ModelError(f"{quoted(name)} leads outside its folder, {folder}")
    return folder / name
