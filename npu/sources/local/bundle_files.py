"""Opens the files of a bundle, whose names and contents cannot be trusted."""

import stat
from contextlib import closing
from pathlib import Path

from npu.errors import InputError, ModelError, quoted
from npu.hardware.spec import MIB, format_size
from npu.sources.local.lfs import HEAD_BYTES, LFS_POINTER, is_lfs_pointer
from npu.sources.local.paths import real_path, stays_inside
from npu.sources.local.source_file import SourceFile
from npu.text_files import decoded

# A model may have a file for each tensor, and a process often has only 1,024 descriptors.
MAX_OPEN_FILES = 64
MAX_SETTINGS_BYTES = 64 * MIB  # Of each file. The largest tokenisers take about half of that.


def open_member(folder: Path, name: str, keep_open: bool = True) -> SourceFile:
    if not stays_inside(folder, name):
        raise ModelError(f"{quoted(name)} leads outside its folder")
    file = SourceFile(real_path(folder / name), quoted(name), keep_open)
    if fault := fault_of(file):
        file.close()
        raise ModelError(f"cannot read {quoted(name)}: {fault}")
    return file


def fault_of(file: SourceFile) -> str | None:
    if not stat.S_ISREG(file.status.st_mode):
        return "it is not a file"
    # Without this check, a small tensor would read a pointer's text as its weights.
    if is_lfs_pointer(file.read(0, min(HEAD_BYTES, file.size_bytes)).tobytes()):
        return f"it is {LFS_POINTER}"
    return None


def settings_in(file: SourceFile, name: str) -> bytes:
    """Its text in UTF-8, with no byte-order mark, and a newline for every kind of line end."""
    if file.size_bytes > MAX_SETTINGS_BYTES:
        raise ModelError(f"{name} is over the limit of {format_size(MAX_SETTINGS_BYTES)}")
    try:
        return decoded(file.read(0, file.size_bytes).tobytes(), name).encode()
    except InputError as error:
        raise ModelError(str(error)) from None


def read_settings(folder: Path, name: str) -> bytes:
    with closing(open_member(folder, name)) as file:
        return settings_in(file, name)
