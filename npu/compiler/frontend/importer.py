"""From an ONNX model to a graph of primitives."""

import keyword
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import onnx

from npu.compiler import dims
from npu.compiler.builder import Builder
from npu.compiler.dims import Dims

# Importing these modules fills the table of operators.
from npu.compiler.frontend import (  # noqa: F401
    elementwise,
    indexing,
    linear,
    reductions,
    shapes,
    windows,
)
from npu.compiler.frontend.operator import OPERATORS, Context, element_type
from npu.compiler.graph import Graph, Node
from npu.compiler.primitives import Input
from npu.errors import ModelError, quoted

OLDEST_OPSET = 7
_DEFAULT_DOMAINS = ("", "ai.onnx")
_NAMES_SHOWN = 5


def import_model(model: onnx.ModelProto) -> Graph:
    graph = model.graph
    opset = _opset(model)
    _refuse_unsupported(graph)
    if not all(isinstance(info.name, str) for info in (*graph.input, *graph.output)):
        raise ModelError("the name of an input or output is not UTF-8")
    outside = Context(onnx.NodeProto(), "", opset)
    values: dict[str, Node] = {}
    for tensor in graph.initializer:
        with _blaming(f"initializer {quoted(tensor.name)}"):
            values[tensor.name] = outside.tensor(tensor)

    inputs = []
    anonymous = (f"_{number}" for number in count())
    for info in graph.input:
        if info.name not in values:
            with _blaming(f"input {quoted(info.name)}"):
                dtype = element_type(_tensor_type(info).elem_type)
                op = Input(info.name, dtype, _input_shape(info, anonymous))
                inputs.append(Node.make(op, origin=info.name))
                values[info.name] = Builder(info.name).cast(inputs[-1], dtype.in_registers)

    for number, node in enumerate(graph.node):
        context = Context(node, _node_name(node, number), opset)
        with _blaming(f"node {quoted(context.origin)} ({node.op_type})"):
            _convert(node, context, values)

    outputs = {}
    for info in graph.output:
        with _blaming(f"output {quoted(info.name)}"):
            value, declared = _value(values, info.name), info.type.tensor_type.elem_type
            outputs[info.name] = outside.cast(value, element_type(declared)) if declared else value
    return Graph(tuple(inputs), outputs)


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ModelError(f"{culprit}: {error}") from error
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # What operands of the wrong count or rank, or attributes of the wrong kind, lead to.
        raise ModelError(f"{culprit} is malformed: {error}") from error


def _opset(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in _DEFAULT_DOMAINS]
    newest = onnx.defs.onnx_opset_version()
    if versions and not OLDEST_OPSET <= max(versions) <= newest:
        raise ModelError(
            f"the model has opset {max(versions)}; export it with one of {OLDEST_OPSET} to {newest}"
        )
    return int(max(versions, default=newest))


def _node_name(node: onnx.NodeProto, number: int) -> str:
    return str(node.name or f"{node.op_type}#{number}")


def _refuse_unsupported(graph: onnx.GraphProto) -> None:
    unsupported = defaultdict(list)
    for number, node in enumerate(graph.node):
        kind = node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        if kind not in OPERATORS:
            unsupported[kind].append(quoted(_node_name(node, number)))
    entries = []
    for kind, names in unsupported.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        entries.append(f"{quoted(kind)[1:-1]} at {', '.join(names[:_NAMES_SHOWN])}{more}")
    if entries:
        raise ModelError(f"unsupported operators: {'; '.join(entries)}")


def _tensor_type(info: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    if not info.type.HasField("tensor_type"):
        raise ValueError("only tensors are supported")
    return info.type.tensor_type


def _input_shape(info: onnx.ValueInfoProto, anonymous: Iterator[str]) -> Dims:
    """Axes with one name have one length, unless that name is a way to spell "unknown"."""
    if not info.type.tensor_type.HasField("shape"):
        raise ValueError("its rank is not declared; export the model with input shapes")
    shape: Dims = ()
    for dim in info.type.tensor_type.shape.dim:
        name = dim.dim_param
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape += (dim.dim_value,)
        elif _is_real_name(name) and dims.symbol(name) not in shape:
            shape += (dims.symbol(name),)
        else:
            shape += (dims.symbol(next(anonymous)),)
    return shape


def _is_real_name(name: str) -> bool:
    usable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return usable and name[0] != "_" and name.lower() not in ("unk", "unknown", "dynamic")


def _value(values: dict[str, Node], name: str) -> Node:
    if name not in values:
        raise ValueError(f"nothing before it defines {quoted(name)}")
    return values[name]


def _check_attribute_types(node: onnx.NodeProto, opset: int) -> None:
    try:
        declared = onnx.defs.get_schema(node.op_type, opset).attributes
    except onnx.defs.SchemaError:
        raise ValueError(f"opset {opset} does not have this operator") from None
    for each in node.attribute:
        if each.name not in declared:
            raise ValueError(f"opset {opset} does not have the attribute {quoted(each.name)}")
        expected = str(declared[each.name].type).removeprefix("AttrType.")
        if onnx.AttributeProto.AttributeType.Name(each.type) != expected:
            raise ValueError(f"the attribute {quoted(each.name)} must be {expected}")


def _convert(node: onnx.NodeProto, context: Context, values: dict[str, Node]) -> None:
    _check_attribute_types(node, context.opset)
    operands = [_value(values, name) if name else None for name in node.input]
    while operands and operands[-1] is None:
        operands.pop()
    result = OPERATORS[node.op_type](context, *operands)
    results = [result] if isinstance(result, Node) else result
    if context.unread_attributes:
        raise ValueError(f"the attribute {quoted(min(context.unread_attributes))} is not supported")
    for number, name in enumerate(node.output):
        if name and number >= len(results):
            raise ValueError(f"its output {quoted(name)} is not supported")
        if name:
            values[name] = results[number]
