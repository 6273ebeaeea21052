"""A model's edge: how its inputs and outputs, as callers see them, differ from its graph's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from npu.compiler.ir.element_types import EmulatedType
from npu.compiler.ir.graph import Graph
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.storage import stcm

Labels = tuple[int | str, ...]


@dataclass(frozen=True)
class Edge:
    """It is false if callers see the graph as it is.

    `types` has the inputs and outputs whose type the card lacks, by name. `vocabulary` has the
    strings that the graph knows by index. `maps` has the outputs that ZipMap gives, with the label
    of each column.
    """

    types: Mapping[str, EmulatedType] = field(default_factory=dict)
    vocabulary: tuple[str, ...] = ()
    maps: Mapping[str, Labels] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.types or self.maps)

    def of_inputs(self, graph: Graph) -> "Edge":
        """The edge of a graph that has the same inputs, and other outputs."""
        inputs = graph.named_inputs
        return Edge({k: v for k, v in self.types.items() if k in inputs}, self.vocabulary)


NO_EDGE = Edge()


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    types: dict[str, str]
    vocabulary: tuple[str, ...]
    maps: dict[str, Labels]


def encode(edge: Edge) -> bytes:
    types = {name: each.name for name, each in edge.types.items()}
    return msgspec.json.encode(_Record(types, edge.vocabulary, dict(edge.maps)))


def decode(data: bytes, graph: Graph) -> Edge:
    try:
        record = msgspec.json.decode(data, type=_Record)
        types = {name: EmulatedType[each] for name, each in record.types.items()}
        edge = Edge(types, record.vocabulary, record.maps)
        if _is_for(edge, graph):
            return edge
    except (*stcm.SIGNS_OF_DAMAGE, KeyError):
        pass
    raise stcm.damaged("the types of its inputs and outputs are malformed")


def _is_for(edge: Edge, graph: Graph) -> bool:
    ends = [*graph.named_inputs.items(), *graph.outputs.items()]
    for name, labels in edge.maps.items():
        scores = graph.outputs[name]
        if scores.dtype is not DType.FP32 or scores.rank != 2 or len(set(map(type, labels))) != 1:
            return False
        if dims.differ(scores.shape[1], len(labels)):
            return False
    return (
        edge.types.keys() <= dict(ends).keys()
        and all(x.dtype is edge.types[name].stored for name, x in ends if name in edge.types)
        and len(set(edge.vocabulary)) == len(edge.vocabulary)
    )
