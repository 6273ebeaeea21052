"""The .stcm container: named sections of bytes, under a version and a checksum.

    magic (8 bytes) | version (u32) | index length (u32) | file length (u64) | SHA-256 (32 bytes)
    index: JSON, {section name: [offset, length]}, with offsets counted from the first section
    sections, each starting at a multiple of 64

Numbers are little-endian. The checksum covers every byte but its own.
"""

import hashlib
import json
import struct
from collections.abc import Mapping
from pathlib import Path

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from npu.errors import ModelError
from npu.files import atomic_write
from npu.isa.dtypes import Array
from npu.isa.memory import ALIGNMENT, aligned

MAGIC = b"\x89STCM\r\n\x1a"
FORMAT_VERSION = 1

_HEADER = struct.Struct("<8sIIQ")
_INDEX_START = _HEADER.size + hashlib.sha256().digest_size
_INDEX = TypeAdapter(dict[str, tuple[NonNegativeInt, NonNegativeInt]])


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
    with atomic_write(path) as file:
        file.writelines([header, checksum.digest(), text, *body])


def read(data: Array) -> dict[str, Array]:
    """The sections of a file that starts with MAGIC, as views of its bytes."""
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
    checksum = hashlib.sha256(data[: _HEADER.size].data)
    checksum.update(data[_INDEX_START:].data)
    if checksum.digest() != data[_HEADER.size : _INDEX_START].tobytes():
        raise damaged("its checksum does not match")
    body = data[_INDEX_START + index_bytes :]
    try:
        index = _INDEX.validate_json(data[_INDEX_START : _INDEX_START + index_bytes].tobytes())
    except ValidationError:
        raise damaged("its index is malformed") from None
    if any(offset + length > len(body) for offset, length in index.values()):
        raise damaged("a section lies outside it")
    return {name: body[offset : offset + length] for name, (offset, length) in index.items()}


def damaged(reason: str) -> ModelError:
    return ModelError(f"the file is damaged ({reason}); copy or compile it again")
