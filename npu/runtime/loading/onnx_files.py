"""Opens an ONNX model for compiling: its graph is parsed, and its weights are read later."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from npu.compiler.frontend.tensors import OnnxModel, StoredBytes, no_external_data
from npu.errors import ModelError
from npu.isa.dtypes import Array
from npu.sources.local.external_data import Place, open_external_files
from npu.sources.local.lfs import HEAD_BYTES, LFS_POINTER, is_lfs_pointer
from npu.sources.local.outline import OWN_FILE, parse_outline
from npu.sources.local.source_file import SourceFile


def from_bytes(data: bytes) -> OnnxModel:
    def read(start: int, stop: int) -> Array:
        return np.frombuffer(data, np.uint8)[start:stop].copy()  # The copy is aligned.

    return OnnxModel(
        _parsed(read, len(data)), partial(_find, {OWN_FILE: StoredBytes(len(data), read)})
    )


def from_file(
    file: SourceFile, folder: Path, stack: ExitStack
) -> tuple[OnnxModel, dict[str, SourceFile]]:
    """Also returns the files of its external data, which `stack` closes, sorted by name."""
    proto = outline_of(file)
    external = open_external_files(proto, folder, stack)
    files = {x: StoredBytes(y.size_bytes, y.read) for x, y in {OWN_FILE: file, **external}.items()}
    return OnnxModel(proto, partial(_find, files)), external


def outline_of(file: SourceFile) -> onnx.ModelProto:
    return _parsed(file.read, file.size_bytes)


def _find(files: Mapping[str, StoredBytes], tensor: onnx.TensorProto) -> StoredBytes:
    location, offset, length = Place.of(tensor)
    if (file := files.get(location)) is None:
        return no_external_data(tensor)
    length = max(file.size_bytes - offset, 0) if length is None else length
    if offset + length > file.size_bytes:
        raise ValueError("its data ends after its file")
    return StoredBytes(length, lambda start, stop: file.read(offset + start, offset + stop))


def _parsed(read: Callable[[int, int], Array], size_bytes: int) -> onnx.ModelProto:
    try:
        model = parse_outline(read, size_bytes)
    except DecodeError:
        model = onnx.ModelProto()
    # The opsets come after the graph, so a file that was cut between the two has none.
    if not model.graph.output or not model.opset_import:
        if is_lfs_pointer(read(0, min(HEAD_BYTES, size_bytes)).tobytes()):
            raise ModelError(f"it is {LFS_POINTER}")
        raise ModelError("it is not an ONNX or .stcm model, or it is truncated or damaged")
    return model
