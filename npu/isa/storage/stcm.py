"""The .stcm container: named sections of bytes, under a version and a checksum.

    magic (8 bytes) | version (u32) | index length (u32) | file length (u64) | SHA-256 (32 bytes)
    index: JSON, {section name: [offset, length]}, with offsets counted from the first section
    sections, each starting at a multiple of 64

Numbers are little-endian. The checksum covers every byte but its own.
"""

import hashlib
import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from npu.errors import ModelError
from npu.files import output_file
from npu.isa.dtypes import Array
from npu.isa.memory import ALIGNMENT, aligned

MAGIC = b"\x89STCM\r\n\x1a"
FORMAT_VERSION = 4

_HEADER = struct.Struct("<8sIIQ")
_INDEX_START = _HEADER.size + hashlib.sha256().digest_size
Count = Annotated[int, msgspec.Meta(ge=0)]
# What decoding a section that is not well formed can raise.
SIGNS_OF_DAMAGE = (
    msgspec.DecodeError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    SyntaxError,
    RecursionError,
)
_INDEX = msgspec.json.Decoder(dict[str, tuple[Count, Count]])


def write(path: Path, sections: Mapping[str, bytes | Array]) -> None:
    index: dict[str, tuple[int, int]] = {}
    body: list[bytes | memoryview] = []
    offset = 0
    for name, data in sections.items():
        index[name] = (offset, len(data))
        body += [data if isinstance(data, bytes) else data.data, bytes(-len(data) % ALIGNMENT)]
        offset += aligned(len(data))
    text = json.dumps(index).encode()
    text = text.ljust(aligned(_INDEX_START + len(text)) - _INDEX_START)
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, len(text), _INDEX_START + len(text) + offset)
    checksum = hashlib.sha256(header + text)
    for part in body:
        checksum.update(part)
    with output_file(path) as file:
        file.writelines([header, checksum.digest(), text, *body])


def is_stcm(start: bytes) -> bool:
    """Whether a file with these first bytes is one, or what is left of one."""
    return bool(start) and MAGIC.startswith(start[: len(MAGIC)])


def digest_of(chunks: Iterable[Array]) -> bytes:
    """The checksum that a file should hold, from its bytes in order, as they arrive."""
    checksum, position = hashlib.sha256(), 0
    for chunk in chunks:
        checksum.update(chunk[: max(_HEADER.size - position, 0)].data)
        checksum.update(chunk[max(_INDEX_START - position, 0) :].data)
        position += len(chunk)
    return checksum.digest()


def read(data: Array, digest: bytes | None = None) -> dict[str, Array]:
    """The sections of a file, as views of its bytes. Give their `digest_of`, if it is at hand."""
    if len(data) < _INDEX_START:
        raise ModelError("the file is truncated; copy or compile it again")
    _, version, index_bytes, file_bytes = _HEADER.unpack_from(data.data)
    if version > FORMAT_VERSION:
        raise ModelError(
            f"the file has .stcm format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade stream-npu"
        )
    if len(data) < file_bytes:
        raise ModelError(
            f"the file is truncated ({len(data)} of {file_bytes} bytes); copy or compile it again"
        )
    if (digest or digest_of([data])) != data[_HEADER.size : _INDEX_START].tobytes():
        raise damaged("its checksum does not match")
    body = data[_INDEX_START + index_bytes :]
    try:
        index = _INDEX.decode(data[_INDEX_START : _INDEX_START + index_bytes].tobytes())
    except SIGNS_OF_DAMAGE:
        raise damaged("its index is malformed") from None
    if any(offset + length > len(body) for offset, length in index.values()):
        raise damaged("a section lies outside it")
    return {name: body[offset : offset + length] for name, (offset, length) in index.items()}


def damaged(reason: str) -> ModelError:
    return ModelError(f"the file is damaged ({reason}); copy or compile it again")
