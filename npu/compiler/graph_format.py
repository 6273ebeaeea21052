"""A graph as JSON: the lasting part of a .stcm file, which every later release must read.

    {"nodes": [{"op": "reshape", "attributes": {"shape": ["4*batch", 8]}, "inputs": [3],
                "origin": "/flatten", "half": true}, ...],
     "inputs": [0], "outputs": {"logits": 17}}

Nodes refer to earlier ones by position. Attributes are the fields of the primitive, so those names
are part of the format too.
"""

import json
from collections.abc import Collection
from dataclasses import fields
from functools import cache
from typing import Any

from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from npu.compiler import dims, primitives
from npu.compiler.dims import Dim, Dims
from npu.compiler.graph import Graph, Node
from npu.compiler.primitives import Constant, Input, Primitive
from npu.isa import stcm
from npu.isa.dtypes import Array, DType
from npu.isa.tile import Space, Tile

_CLASSES: dict[str, type[Primitive]] = {
    "input": primitives.Input,
    "constant": primitives.Constant,
    "sizes": primitives.Sizes,
    "iota": primitives.Iota,
    "elementwise": primitives.Elementwise,
    "reduce": primitives.Reduce,
    "contract": primitives.Contract,
    "gather": primitives.Gather,
    "concat": primitives.Concat,
    "reshape": primitives.Reshape,
    "transpose": primitives.Transpose,
    "broadcast": primitives.Broadcast,
    "slice": primitives.Slice,
    "window": primitives.Window,
}
_NAMES = {cls: name for name, cls in _CLASSES.items()}


class _NodeRecord(BaseModel):
    op: str
    attributes: dict[str, Any]
    inputs: list[NonNegativeInt]
    origin: str
    half: bool


class _GraphRecord(BaseModel):
    nodes: list[_NodeRecord]
    inputs: list[NonNegativeInt]
    outputs: dict[str, NonNegativeInt]


class _ConstantRecord(BaseModel):
    dtype: DType
    stored: DType
    shape: tuple[NonNegativeInt, ...]
    address: NonNegativeInt


def encode(graph: Graph) -> bytes:
    """The graph's constants must be pooled."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    nodes = [
        {
            "op": _NAMES[type(node.op)],
            "attributes": _attributes(node.op),
            "inputs": [numbers[each] for each in node.inputs],
            "origin": node.origin,
            "half": node.half,
        }
        for node in graph.nodes
    ]
    inputs = [numbers[node] for node in graph.inputs]
    outputs = {name: numbers[node] for name, node in graph.outputs.items()}
    # The only values that JSON lacks are symbolic dims.
    return json.dumps({"nodes": nodes, "inputs": inputs, "outputs": outputs}, default=repr).encode()


def _attributes(op: Primitive) -> dict[str, object]:
    if isinstance(op, Constant):
        stored, shape = DType.of(op.data), op.data.shape
        return {"dtype": op.dtype, "stored": stored, "shape": shape, "address": op.address}
    return {field.name: getattr(op, field.name) for field in fields(op)}


def decode(data: bytes, weights: Array) -> Graph:
    try:
        return _decode(_GraphRecord.model_validate_json(data), weights)
    except (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError, RecursionError):
        raise stcm.damaged("its graph is malformed") from None


def _decode(record: _GraphRecord, weights: Array) -> Graph:
    nodes: list[Node] = []
    symbols: set[str] = set()
    for each in record.nodes:
        cls = _CLASSES[each.op]
        op: Primitive
        if cls is Constant:
            op = _constant(_ConstantRecord(**each.attributes), weights)
        else:
            types = {field.name: field.type for field in fields(cls)}
            allowed = None if cls is Input else symbols
            op = cls(**{k: _value(v, types[k], allowed) for k, v in each.attributes.items()})
        if isinstance(op, Input):
            symbols.update(_symbol(dim) for dim in op.shape if not isinstance(dim, int))
        nodes.append(Node.make(op, tuple(nodes[i] for i in each.inputs), each.origin, each.half))
    inputs = tuple(nodes[number] for number in record.inputs)
    if inputs != tuple(node for node in nodes if isinstance(node.op, Input)):
        raise ValueError("the inputs are not the input nodes")
    return Graph(inputs, {name: nodes[number] for name, number in record.outputs.items()})


def _symbol(dim: Dim) -> str:
    if (name := dims.symbol_name(dim)) is None:
        raise ValueError("an input's length is neither a number nor a name")
    return name


def _constant(record: _ConstantRecord, weights: Array) -> Constant:
    tile = Tile.dense(Space.WEIGHTS, record.address, record.stored, record.shape)
    return Constant(tile.array(weights), record.dtype, record.address)


def _value(value: Any, kind: Any, symbols: Collection[str] | None) -> Any:
    if kind == Dims:
        return tuple(_value(each, Dim, symbols) for each in value)
    if kind == Dim:
        return dims.parse(str(value), symbols)
    return _adapter(kind).validate_python(value)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
