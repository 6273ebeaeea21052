"""Keeps native kernels on disk, for later processes to reuse.

The cache only saves time: if anything is wrong with it, the kernel is silently compiled again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, cast

from npu.disk_cache import DiskCache, source_digest
from npu.emulator.jit.llvm.target import TOOLCHAIN, MachineCode, Target
from npu.folders import user_cache_dir

FOLDER_VARIABLE = "STC_KERNEL_CACHE"
MAX_CACHE_BYTES = 64 << 20

# Eviction reads the whole folder, so only one key in this many triggers it.
_WRITES_PER_EVICTION = 64
# The JIT and all that it may import. Read at import: later, the files may have been edited.
_SOURCE = source_digest(
    *(Path(__file__).parents[3] / each for each in ("emulator/jit", "isa", "hardware"))
)

_Arguments = ParamSpec("_Arguments")
_Generator = Callable[Concatenate[Target, _Arguments], MachineCode]


def cached_kernel(generate: _Generator[_Arguments]) -> _Generator[_Arguments]:
    """`functools.cache`, across processes. An argument's `repr` must describe it completely."""

    @wraps(generate)
    def load_or_generate(
        target: Target, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> MachineCode:
        folder = _configured_folder()
        if folder is None or _SOURCE is None:
            return generate(target, *args, **kwargs)
        kernels = DiskCache(folder, ".kernel", MAX_CACHE_BYTES)
        call = (generate.__module__, generate.__qualname__, args, kwargs)
        entry = kernels.entry(_SOURCE, TOOLCHAIN, target.cpu, sorted(target.features), call)
        # An entry is the function's name on a line, and then the object file.
        if body := kernels.read(entry):
            name, _, object_file = body.partition(b"\n")
            return MachineCode(name.decode(), object_file)
        code = generate(target, *args, **kwargs)
        with suppress(OSError):
            kernels.write(entry, code.name.encode() + b"\n" + code.object_file)
            if int(entry.name[:4], 16) % _WRITES_PER_EVICTION == 0:
                kernels.evict()
        return code

    return cast("_Generator[_Arguments]", cache(load_or_generate))


def _configured_folder() -> Path | None:
    if setting := os.environ.get(FOLDER_VARIABLE):
        return None if setting == "off" else Path(setting)
    return user_cache_dir("kernels")
