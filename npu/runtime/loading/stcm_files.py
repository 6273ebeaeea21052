"""Reads .stcm files. A model's weights are views of the one copy of its file."""

import numpy as np

from npu.compiler.compiled import CompiledModel, open_stcm
from npu.hardware.spec import MIB
from npu.isa.dtypes import Array
from npu.isa.memory import allocate
from npu.isa.storage import stcm
from npu.runtime.device.background import mapped_on_threads
from npu.runtime.programs.executables import gc_paused
from npu.sources.local.source_file import BLOCK_BYTES, SourceFile

_CHUNK_BYTES = 8 * MIB


def is_stcm(file: SourceFile) -> bool:
    return stcm.is_stcm(
        _filled(np.empty(min(BLOCK_BYTES, file.size_bytes), np.uint8), file, 0).tobytes()
    )


def from_bytes(data: bytes) -> CompiledModel:
    """From a copy in which weights are aligned and on huge pages, as those of a file are."""
    copy = allocate(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    copy.flags.writeable = False
    return open_stcm(copy)


@gc_paused()
def from_file(file: SourceFile) -> CompiledModel:
    """Reading and hashing overlap on two threads, since either can be the slower."""
    data = allocate(file.size_bytes)

    def fill(start: int) -> Array:
        return _filled(data[start : start + _CHUNK_BYTES], file, start)

    with mapped_on_threads(fill, range(0, len(data), _CHUNK_BYTES), 1, "npu-reader") as chunks:
        digest = stcm.digest_of(chunks)
    data.flags.writeable = False
    return open_stcm(data, digest)


def check_intact(file: SourceFile) -> None:
    """Verify its length, checksum and index, with one chunk in memory at a time."""
    data = allocate(file.size_bytes)  # Each chunk goes to its start, so the rest costs no RAM.
    starts = range(0, len(data), _CHUNK_BYTES)
    digest = stcm.digest_of(_filled(data[: len(data) - x][:_CHUNK_BYTES], file, x) for x in starts)
    _filled(data[:_CHUNK_BYTES], file, 0)
    stcm.read(data, digest)


def _filled(data: Array, file: SourceFile, start: int) -> Array:
    file.read_into(data, start)
    return data
