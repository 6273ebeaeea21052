"""ONNX external data: weights in other files, which must lie in the model's own folder.

onnx reads each tensor. The checks around that are ours: no path may leave the folder, and no file
may be a Git LFS pointer or truncated.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.checker import ValidationError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from npu.errors import ModelError, quoted
from npu.sources.lfs import HEAD_BYTES, LFS_POINTER, is_lfs_pointer
from npu.sources.paths import is_downward, real_path, stays_inside


def external_files(model_file: Path) -> list[str]:
    """The files that must be fetched with a model, relative to its folder."""
    try:
        model = onnx.ModelProto.FromString(model_file.read_bytes())
    except DecodeError:
        return []  # Not ONNX. The loader will open it as .stcm, or report what is wrong.
    return external_locations(model)


def external_locations(model: onnx.ModelProto) -> list[str]:
    """The files that the model's weights are still to be read from, sorted by name."""
    locations = sorted({_location(tensor).value for tensor in _external_tensors(model)})
    for location in locations:
        if not isinstance(location, str) or not is_downward(location):
            raise _outside(location)
    return locations


def load_external_data(model: onnx.ModelProto, folder: Path) -> list[onnx.TensorProto]:
    """Read the weights into the model, and return the tensors that they went to."""
    tensors = list(_external_tensors(model))
    for tensor in tensors:
        location = _location(tensor)
        if not isinstance(location.value, str) or not stays_inside(folder, location.value):
            raise _outside(location.value)
        # onnx rejects every symbolic link, even one that stays inside the folder.
        name, path = quoted(location.value), real_path(folder / location.value)
        location.value = path.name
        try:
            _check_complete(path, tensor)
            load_external_data_for_tensor(tensor, str(path.parent))
        except OSError as error:
            raise ModelError(f"cannot read its external data {name}: {error.strerror}") from error
        except (ValidationError, RuntimeError, ValueError, TypeError) as error:
            raise ModelError(f"cannot read its external data {name}: {error}") from error
        tensor.data_location = onnx.TensorProto.DEFAULT  # Older releases of onnx leave it external.
    return tensors


def _check_complete(path: Path, tensor: onnx.TensorProto) -> None:
    """Without the LFS check, a small tensor would read a pointer's text as its weights."""
    size_bytes = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        if is_lfs_pointer(file.read(HEAD_BYTES)):
            raise ValueError(f"it is {LFS_POINTER}")
    end = sum(int(each.value) for each in tensor.external_data if each.key in ("offset", "length"))
    if size_bytes < end:
        raise ValueError(
            f"it is truncated ({size_bytes} of at least {end} bytes), perhaps half-copied; "
            "copy it again"
        )


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """At any depth: initializers, attributes, subgraphs, functions."""
    if isinstance(message, onnx.TensorProto):
        if uses_external_data(message):
            yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _external_tensors(child)


def _location(tensor: onnx.TensorProto) -> onnx.StringStringEntryProto:
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    if len(entries) != 1:
        raise ModelError(
            f"the external data of {quoted(tensor.name)}: expected 1 location, got {len(entries)}"
        )
    return entries[0]


def _outside(location: object) -> ModelError:
    return ModelError(f"cannot read its external data: {quoted(location)} is outside its folder")
