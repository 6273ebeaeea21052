"""A graph as JSON: the stable part of a .stcm file, which every later release must read.

    {"nodes": [{"op": "reshape", "attributes": {"shape": ["4*batch", 8]}, "inputs": [3],
                "origin": "/flatten", "half": true}, ...],
     "inputs": [0], "outputs": {"logits": 17}, "version": 2}

Nodes refer to earlier ones by position. `op` is the primitive's class in lower case, and attributes
are its fields, so all those names are part of the format. A custom node's kernel is a position
among the file's kernels.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, Literal, get_args

import msgspec

from npu.compiler.ir.control import Measure, Parameter, Result
from npu.compiler.ir.custom_form import Definition
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph, Node, Op
from npu.compiler.ir.primitives import Constant, Dequantize
from npu.compiler.storage.checks import check_graph
from npu.compiler.storage.migration import from_version_1
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import Encoding
from npu.isa.storage import stcm
from npu.isa.tile import Space, Tile

# A `Dequantize` exists only during import.
_CLASSES: dict[str, type[Op]] = {x.__name__.lower(): x for x in get_args(Op) if x is not Dequantize}
_NAMES = {cls: name for name, cls in _CLASSES.items()}
_TYPES = {cls: {field.name: field.type for field in fields(cls)} for cls in _NAMES}


class _NodeRecord(msgspec.Struct):
    op: str
    attributes: dict[str, Any]
    inputs: list[stcm.Count]
    origin: str
    half: bool


class _GraphRecord(msgspec.Struct):
    nodes: list[_NodeRecord]
    inputs: list[stcm.Count]
    outputs: dict[str, stcm.Count]
    version: Literal[1, 2] = 1


class _ConstantRecord(msgspec.Struct):
    dtype: DType
    stored: DType
    shape: tuple[stcm.Count, ...]
    address: stcm.Count


class _CustomRecord(msgspec.Struct):
    kernel: stcm.Count
    position: stcm.Count
    lengths: list[int | str]


def kernels_in(graph: Graph) -> list[Definition]:
    return list(dict.fromkeys(x.op.kernel for x in graph.nodes if isinstance(x.op, Custom)))


def encode(graph: Graph) -> bytes:
    """The graph's constants must be pooled."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    kernels = kernels_in(graph)
    nodes = [
        {
            "op": _NAMES[type(node.op)],
            "attributes": _attributes(node.op, kernels),
            "inputs": [numbers[each] for each in node.inputs],
            "origin": node.origin,
            "half": node.half,
        }
        for node in graph.nodes
    ]
    inputs = [numbers[node] for node in graph.inputs]
    outputs = {name: numbers[node] for name, node in graph.outputs.items()}
    # The only values that JSON lacks are symbolic dims.
    record = {"nodes": nodes, "inputs": inputs, "outputs": outputs, "version": 2}
    return json.dumps(record, default=repr).encode()


def _attributes(op: Op, kernels: Sequence[Definition]) -> dict[str, object]:
    if isinstance(op, Custom):
        return {"kernel": kernels.index(op.kernel), "position": op.position, "lengths": op.lengths}
    if isinstance(op, Constant):
        stored, shape = DType.of(op.data), op.data.shape
        return {"dtype": op.dtype, "stored": stored, "shape": shape, "address": op.address}
    attributes = {field.name: getattr(op, field.name) for field in fields(op)}
    return {k: asdict(v) if isinstance(v, Encoding) else v for k, v in attributes.items()}


def decode(
    data: bytes, weights: Array, kernels: Sequence[Definition] = (), is_calibrated: bool = False
) -> Graph:
    try:
        record = msgspec.json.decode(data, type=_GraphRecord, strict=False)
        graph = _decode(record, weights, kernels)
        graph = from_version_1(graph, is_calibrated) if record.version == 1 else graph
        check_graph(graph)
        return graph
    except stcm.SIGNS_OF_DAMAGE:
        raise stcm.damaged("its graph is malformed") from None


def _decode(record: _GraphRecord, weights: Array, kernels: Sequence[Definition]) -> Graph:
    nodes: list[Node] = []
    definitions: dict[str, Node] = {}
    for each in record.nodes:
        cls = _CLASSES[each.op]
        op: Op
        if cls is Constant:
            op = _constant(msgspec.convert(each.attributes, _ConstantRecord), weights)
        elif cls is Custom:
            call = msgspec.convert(each.attributes, _CustomRecord)
            op = Custom(kernels[call.kernel], call.position, _value(call.lengths, Dims))
        else:
            op = cls(**{k: _value(v, _TYPES[cls][k]) for k, v in each.attributes.items()})
        nodes.append(Node.make(op, tuple(nodes[i] for i in each.inputs), each.origin, each.half))
        if isinstance(op, Measure | Parameter | Result):
            definitions.update(dict.fromkeys(op.symbols, nodes[-1]))
    inputs = tuple(nodes[number] for number in record.inputs)
    outputs = {name: nodes[number] for name, number in record.outputs.items()}
    return Graph(inputs, outputs, definitions)


def _constant(record: _ConstantRecord, weights: Array) -> Constant:
    tile = Tile.dense(Space.WEIGHTS, record.address, record.stored, record.shape)
    return Constant(tile.array(weights), record.dtype, record.address)


def _value(value: Any, kind: Any) -> Any:
    if kind == Dims:
        return tuple(_value(each, Dim) for each in value)
    if kind == Dim:
        return value if type(value) is int else dims.parse(str(value))
    return msgspec.convert(value, kind, strict=False)
