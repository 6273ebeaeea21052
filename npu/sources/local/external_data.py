"""ONNX external data: weights in other files, which must lie in the model's own folder."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import uses_external_data

from npu.errors import ModelError, quoted
from npu.sources.local.bundle_files import MAX_OPEN_FILES, fault_of
from npu.sources.local.outline import OWN_FILE, parse_outline
from npu.sources.local.paths import is_downward, real_path, stays_inside
from npu.sources.local.source_file import SourceFile


class Place(NamedTuple):
    """Where a tensor's data is. With no `length`, it lasts to the end of its file."""

    location: str
    offset: int
    length: int | None

    @classmethod
    def of(cls, tensor: onnx.TensorProto) -> "Place":
        what = f"the external data of {quoted(tensor.name)}"
        locations = [each.value for each in tensor.external_data if each.key == "location"]
        if len(locations) != 1:
            raise ModelError(f"{what}: expected 1 location, got {len(locations)}")
        (location,) = locations
        if not isinstance(location, str) or not (location == OWN_FILE or is_downward(location)):
            raise _outside(location)
        given = {x.key: x.value for x in tensor.external_data if x.key in ("offset", "length")}
        try:
            numbers = {key: int(value) for key, value in given.items()}
            if min(numbers.values(), default=0) < 0:
                raise ValueError("one is negative")
        except ValueError as error:
            raise ModelError(f"{what}: its offset and length must be counts of bytes") from error
        return cls(location, numbers.get("offset", 0), numbers.get("length"))


def external_files(model_file: Path) -> list[str]:
    """The files that must be fetched with a model, relative to its folder and sorted by name."""
    try:
        with closing(SourceFile(model_file)) as file:
            model = parse_outline(file.read, file.size_bytes)
    except DecodeError:
        return []  # Not ONNX. The loader will open it as .stcm, or report what is wrong.
    return list(_least_sizes(model))


def open_external_files(
    model: onnx.ModelProto, folder: Path, stack: ExitStack
) -> dict[str, SourceFile]:
    """Open and check the files, in the order of their locations. `stack` closes them."""
    files: dict[str, SourceFile] = {}
    for location, least_bytes in _least_sizes(model).items():
        path, label = real_path(folder / location), f"its external data {quoted(location)}"
        if not stays_inside(folder, location):
            raise _outside(location)
        file = SourceFile(path, label, keep_open=len(files) < MAX_OPEN_FILES)
        files[location] = stack.enter_context(closing(file))
        if fault := _fault_of(file, least_bytes):
            raise ModelError(f"cannot read {label}: {fault}")
    return files


def _fault_of(file: SourceFile, least_bytes: int) -> str | None:
    if fault := fault_of(file):
        return fault
    if file.status.st_nlink > 1:
        return "it has several hard links, and so may be a file from outside its folder; copy it"
    if file.size_bytes < least_bytes:
        return (
            f"it is truncated ({file.size_bytes} of at least {least_bytes} bytes), "
            "perhaps half-copied; copy it again"
        )
    return None


def _least_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """For each location, where its last tensor ends."""
    ends: dict[str, int] = {}
    for location, offset, length in map(Place.of, _external_tensors(model)):
        if location != OWN_FILE:
            ends[location] = max(ends.get(location, 0), offset + (length or 0))
    return dict(sorted(ends.items()))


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


def _outside(location: object) -> ModelError:
    return ModelError(f"cannot read its external data: {quoted(location)} is outside its folder")
