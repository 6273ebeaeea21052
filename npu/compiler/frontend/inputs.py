"""A model's inputs, with a symbol for each length that is not fixed."""

import keyword
from collections.abc import Iterator, Mapping
from itertools import count

import onnx

from npu.compiler.frontend.operator import element_type
from npu.compiler.graph import Node
from npu.compiler.primitives import Input
from npu.errors import quoted
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.tile import Shape

_WORDS_FOR_UNKNOWN = ("unk", "unknown", "dynamic", "none", "any")


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights among the inputs too. Those are constants."""
    constants = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in constants]


def model_inputs(graph: onnx.GraphProto, shapes: Mapping[str, Shape]) -> dict[str, Node]:
    anonymous = (f"_{number}" for number in count())
    inputs = {}
    for info in fed_inputs(graph):
        try:
            inputs[info.name] = _input(info, shapes.get(info.name), anonymous)
        except ValueError as error:
            raise ValueError(f"input {quoted(info.name)}: {error}") from error
    return inputs


def _input(info: onnx.ValueInfoProto, example: Shape | None, anonymous: Iterator[str]) -> Node:
    if not info.type.HasField("tensor_type"):
        raise ValueError("only tensors are supported")
    declared = info.type.tensor_type
    if declared.HasField("shape"):
        shape = _shape(declared.shape, anonymous)
    elif example is not None:
        shape = tuple(dims.symbol(next(anonymous)) for _ in example)
    else:
        raise ValueError(
            "its rank is not declared; compile the model with a shape for it, such as "
            "`stc compile --shape NAME=1x3x224x224`, and any lengths will then do"
        )
    return Node.make(Input(info.name, element_type(declared.elem_type), shape), origin=info.name)


def _shape(declared: onnx.TensorShapeProto, anonymous: Iterator[str]) -> Dims:
    """Axes with one name have one length, unless that name is a way to spell "unknown"."""
    shape: Dims = ()
    for dim in declared.dim:
        name = dim.dim_param
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape += (dim.dim_value,)
        elif _is_real_name(name) and dims.symbol(name) not in shape:
            shape += (dims.symbol(name),)
        else:
            shape += (dims.symbol(next(anonymous)),)
    return shape


def _is_real_name(name: object) -> bool:
    if not isinstance(name, str):  # It is not UTF-8.
        return False
    usable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return usable and name[0] != "_" and name.lower() not in _WORDS_FOR_UNKNOWN
