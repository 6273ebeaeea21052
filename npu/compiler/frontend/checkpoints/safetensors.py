"""Reads safetensors files as lazy tensors.

A file is the length of its header, that header in JSON, and the tensors' bytes. The safetensors
library would open it by its path, and so bypass the checks with which a `Shard` gives the bytes
that were hashed for the compile cache. It also maps the file, which makes a truncation a SIGBUS.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol

import msgspec

from npu.compiler.frontend.tensors import StoredBytes, from_bytes
from npu.compiler.ir.constants.lazy import Tensor
from npu.compiler.ir.element_types import ElementType, EmulatedType, bits_of
from npu.compiler.ir.primitives import MAX_ELEMENTS, MAX_RANK
from npu.errors import ModelError, quoted
from npu.hardware.spec import MIB, format_size
from npu.isa.dtypes import Array, DType
from npu.isa.tile import Shape

MAX_HEADER_BYTES = 8 * MIB  # Of all the shards. A tensor takes about 100.
_LENGTH_BYTES = 8
_FLOATS: dict[str, ElementType] = {
    "F32": DType.FP32,
    "F16": EmulatedType.FP16,
    "BF16": EmulatedType.BF16,
}

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_ELEMENTS)]


class Shard(Protocol):
    """An open file, as `npu.sources.local.source_file.SourceFile` is."""

    label: str
    size_bytes: int

    def read(self, start: int, stop: int) -> Array: ...


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class StoredTensor:
    """`dtype` is as the header has it. Any is allowed in a tensor that is never read."""

    name: str
    dtype: str
    shape: Shape
    stored: StoredBytes

    def elements(self) -> Tensor:
        if (kind := _FLOATS.get(self.dtype)) is None:
            raise ModelError(
                f"the tensor {quoted(self.name)} is {quoted(self.dtype)}; "
                f"use a checkpoint in {', '.join(_FLOATS)}"
            )
        return from_bytes(self.stored, kind, self.shape)


def read_shards(shards: Sequence[Shard]) -> dict[str, StoredTensor]:
    """Every tensor by its name. Only the headers are read."""
    tensors: dict[str, StoredTensor] = {}
    room_bytes = MAX_HEADER_BYTES
    for shard in shards:
        try:
            header = _header(shard, room_bytes)
            found = _tensors(shard, header)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"cannot read {shard.label}: {error}") from None
        room_bytes -= len(header)
        if repeated := tensors.keys() & found.keys():
            raise ModelError(f"the tensor {quoted(min(repeated))} is in two safetensors files")
        tensors |= found
    return tensors


def _header(shard: Shard, room_bytes: int) -> bytes:
    prefix = shard.read(0, min(_LENGTH_BYTES, shard.size_bytes))
    end = _LENGTH_BYTES + int.from_bytes(prefix.tobytes(), "little")
    if end > shard.size_bytes:
        raise ValueError("it is truncated, or in another format; copy or download it again")
    if end - _LENGTH_BYTES > room_bytes:
        raise ValueError(f"the checkpoint's headers are over {format_size(MAX_HEADER_BYTES)}")
    return shard.read(_LENGTH_BYTES, end).tobytes()


def _tensors(shard: Shard, header: bytes) -> dict[str, StoredTensor]:
    """As the format requires, they fill the rest of the file with no gap or overlap."""
    entries, first = _entries(header), _LENGTH_BYTES + len(header)
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, stop = entry.data_offsets
        if start != end or stop < start:
            fault = "overlaps another" if start < end else "has offsets that leave a gap"
            raise ValueError(f"the tensor {quoted(name)} {fault}")
        kind = _FLOATS.get(entry.dtype)
        if kind and math.prod(entry.shape) * bits_of(kind) != 8 * (stop - start):
            described = f"{entry.dtype} {list(entry.shape)}"
            raise ValueError(f"the {stop - start} bytes of {quoted(name)} are no {described}")
        stored, end = _bytes_at(shard, first + start, stop - start), stop
        tensors[name] = StoredTensor(name, entry.dtype, entry.shape, stored)
    if (size_bytes := first + end) != shard.size_bytes:
        fault = "truncated" if shard.size_bytes < size_bytes else "too long"
        raise ValueError(
            f"it is {fault} ({shard.size_bytes} bytes, not {size_bytes}); copy or download it again"
        )
    return tensors


def _entries(header: bytes) -> dict[str, _Entry]:
    entries, place = {}, "its header"
    try:
        for name, text in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                place = f"the header of {quoted(name)}"
                entries[name] = msgspec.json.decode(text, type=_Entry)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{place} is malformed ({error})") from None
    return entries


def _bytes_at(shard: Shard, offset: int, size_bytes: int) -> StoredBytes:
    return StoredBytes(size_bytes, lambda start, stop: shard.read(offset + start, offset + stop))
