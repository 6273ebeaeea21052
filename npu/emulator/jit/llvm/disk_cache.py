"""Machine code on disk, named after all that went into it, for later processes to reuse.

The cache only saves time: whatever goes wrong with it, the kernel is made again and nothing is
said. An entry appears whole or not at all, and two that have one name are alike, so there are no
locks.
"""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, cast

import npu
from npu.emulator.jit.llvm.target import TOOLCHAIN, MachineCode, Target
from npu.folders import user_cache_dir

FOLDER_VARIABLE = "STC_KERNEL_CACHE"
MAX_CACHE_BYTES = 64 << 20

# Pruning reads the whole folder, so only one key in so many sets it off.
_WRITES_PER_PRUNING = 64
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{16}\.partial)?")

_Form = ParamSpec("_Form")
_Maker = Callable[Concatenate[Target, _Form], MachineCode]


def _source_digest() -> str | None:
    """Of the JIT and all that it may import: in a checkout they change while the version stays."""
    root, folders = Path(npu.__file__).parent, ("emulator/jit", "isa", "hardware")
    try:
        sources = [path.read_bytes() for each in folders for path in _modules(root / each)]
    except OSError:
        return None
    return hashlib.sha256(b"\0".join(sources)).hexdigest() if sources else None


def _modules(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.py") if path.stem.isidentifier())


# Read at once: later, the files might no longer be those that this process runs.
_SOURCE = _source_digest()


def cached_kernel(maker: _Maker[_Form]) -> _Maker[_Form]:
    """`functools.cache`, across processes. An argument's `repr` must say all that matters of it."""

    @wraps(maker)
    def find_or_make(target: Target, /, *form: _Form.args, **named: _Form.kwargs) -> MachineCode:
        folder = _configured_folder(os.environ)
        if folder is None or _SOURCE is None:
            return maker(target, *form, **named)
        recipe = (maker.__module__, maker.__qualname__, form, named)
        key = repr((_SOURCE, TOOLCHAIN, target.cpu, sorted(target.features), recipe))
        name = f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
        with suppress(OSError), _opened(folder) as descriptor:
            if found := _read(descriptor, name):
                return found
        code = maker(target, *form, **named)
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _opened(folder) as descriptor:
                if int(name[:4], 16) % _WRITES_PER_PRUNING == 0:
                    _prune(descriptor)
                _write(descriptor, name, code)
        return code

    return cast("_Maker[_Form]", cache(find_or_make))


def _configured_folder(environ: Mapping[str, str]) -> Path | None:
    if setting := environ.get(FOLDER_VARIABLE):
        return None if setting == "off" else Path(setting)
    return user_cache_dir(environ, "kernels")


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """Files are reached through the descriptor, so the folder that was checked is the one used."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _check_ours(descriptor)
        yield descriptor
    finally:
        os.close(descriptor)


def _check_ours(descriptor: int) -> None:
    """Entries are run as they are, so whoever can write one can act as this user."""
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError


def _open_file(folder: int, name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


def _read(folder: int, name: str) -> MachineCode | None:
    """An entry is a checksum, the function's name on a line, and the object file."""
    with open(name, "rb", opener=partial(_open_file, folder)) as file:
        _check_ours(file.fileno())
        checksum, body = file.read(_CHECKSUM_BYTES), file.read()
        if checksum != _checksum(name, body):
            return None
        with suppress(OSError):
            os.utime(file.fileno())
    function, _, object_file = body.partition(b"\n")
    return MachineCode(function.decode(), object_file)


def _write(folder: int, name: str, code: MachineCode) -> None:
    """With no fsync, which may cost more than the kernel did: the checksum covers a crash."""
    body = code.name.encode() + b"\n" + code.object_file
    unfinished = f"{name}.{os.urandom(8).hex()}.partial"
    try:
        with open(unfinished, "xb", opener=partial(_open_file, folder)) as file:
            file.write(_checksum(name, body) + body)
        os.replace(unfinished, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(unfinished, dir_fd=folder)


def _prune(folder: int) -> None:
    """Remove the least recently used entries. Another process may be doing the same."""
    found = {}
    for name in filter(_OWN_FILE.fullmatch, os.listdir(folder)):
        with suppress(OSError):
            found[name] = os.lstat(name, dir_fd=folder)
    total_bytes = 0
    for name in sorted(found, key=lambda each: found[each].st_mtime_ns, reverse=True):
        total_bytes += max(found[name].st_size, _BLOCK_BYTES)
        if total_bytes > MAX_CACHE_BYTES:
            with suppress(OSError):
                os.unlink(name, dir_fd=folder)
