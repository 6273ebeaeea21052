"""The inputs and outputs that a configuration lists."""

import math
from collections.abc import Callable, Sequence

from npu.errors import ModelError, quoted
from npu.isa.tile import Shape
from serving.core.config import TensorConfig
from serving.core.tensors import ALL_DTYPES, BYTES
from serving.repository.config_file import ConfigFile, Message

ReadLines = Callable[[str], tuple[str, ...]]


def lines_of(text: str) -> tuple[str, ...]:
    """Only ASCII blanks are stripped: any other kind of space is part of a label."""
    text = text.rstrip(" \t\n")
    return tuple(line.strip(" \t") for line in text.split("\n")) if text else ()


def listed_tensors(file: ConfigFile, role: str, read_lines: ReadLines) -> tuple[TensorConfig, ...]:
    tensors: dict[str, TensorConfig] = {}
    for fields in getattr(file.fields, role):
        try:
            if fields.name in tensors:
                raise ModelError("it is listed twice")
            tensors[fields.name] = _tensor(fields, read_lines)
        except ModelError as error:
            name = quoted(fields.name)
            raise type(error)(file.located(f"{role} {name}: {error}", role, name)) from error
    return tuple(tensors.values())


def _tensor(fields: Message, read_lines: ReadLines) -> TensorConfig:
    if not fields.name:
        raise ModelError("it has no name")
    datatype, dims = datatype_of(fields), shape_of("dims", fields.dims)
    reshape = shape_of("reshape", fields.reshape.shape) if fields.HasField("reshape") else None
    if reshape is not None and _extent(reshape) != _extent(dims):
        raise ModelError(f"dims {list(dims)} and reshape {list(reshape)} differ in size")
    label_file = getattr(fields, "label_filename", "")
    labels = read_lines(label_file) if label_file else ()
    return TensorConfig(
        fields.name, datatype, dims, reshape, labels, getattr(fields, "optional", False)
    )


def datatype_of(fields: Message) -> str:
    if not fields.data_type:
        raise ModelError("it has no data_type")
    known = fields.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    name = str(known[fields.data_type].name if fields.data_type in known else fields.data_type)
    datatype = BYTES if name == "TYPE_STRING" else name.removeprefix("TYPE_")
    if datatype not in ALL_DTYPES:
        raise ModelError(f"data_type {name} is not supported: the protocol has no such type")
    return datatype


def shape_of(field: str, sizes: Sequence[int]) -> Shape:
    if any(size < -1 for size in sizes):
        raise ModelError(f"{field}: expected sizes, or -1 for any, got {list(sizes)}")
    return tuple(sizes)


def _extent(shape: Shape) -> tuple[int, int]:
    """What a reshape must keep: how many lengths are free, and the product of the others."""
    return shape.count(-1), abs(math.prod(shape))
