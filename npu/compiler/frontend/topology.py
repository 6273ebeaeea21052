"""The dependencies between the nodes of an ONNX graph or function."""

import heapq
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import onnx

from npu.errors import quoted

_SHAPE_READERS = ("Shape", "Size")


def node_name(node: onnx.NodeProto, number: int) -> str:
    """A node without a name is called after its operator and its position in the file."""
    return str(node.name or f"{node.op_type}#{number}")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (each.g for each in node.attribute if each.HasField("g"))


def given_tensors(graph: onnx.GraphProto) -> set[str]:
    """The names of a graph's inputs and initializers."""
    return {each.name for each in graph.input} | {each.name for each in graph.initializer}


class NodeSorter:
    """Sorts nodes topologically. ONNX requires that order, but some converters do not keep it."""

    def __init__(self) -> None:
        # Cached because a nested loop's body is imported many times. Each entry holds its graph,
        # so that no other object can take its id.
        self._captures: dict[int, tuple[onnx.GraphProto, set[str]]] = {}

    def sorted(
        self, nodes: Sequence[onnx.NodeProto], defined: Container[str]
    ) -> list[tuple[str, onnx.NodeProto]]:
        """The nodes with their names. Nodes that are in topological order already stay in it.

        `defined` has the tensors that exist before any node. Raises ValueError on a cycle.
        """
        named = [(node_name(node, number), node) for number, node in enumerate(nodes)]
        producers: dict[str, int] = {}
        sorter: TopologicalSorter[int] = TopologicalSorter()
        for number, node in enumerate(nodes):
            for name in filter(None, node.output):
                producers.setdefault(name, number)
        for number, node in enumerate(nodes):
            needed = (x for x in self._reads(node) if x in producers and x not in defined)
            sorter.add(number, *(producers[x] for x in needed))
        try:
            sorter.prepare()
        except CycleError as error:
            culprit = named[min(error.args[1])][0]
            raise ValueError(f"node {quoted(culprit)} depends on its own output") from None
        order: list[tuple[str, onnx.NodeProto]] = []
        ready: list[int] = []
        while sorter.is_active():
            for number in sorter.get_ready():
                heapq.heappush(ready, number)
            sorter.done(first := heapq.heappop(ready))
            order.append(named[first])
        return order

    def _reads(self, node: onnx.NodeProto) -> list[str]:
        return [*node.input, *(x for graph in subgraphs(node) for x in self._captured_by(graph))]

    def _captured_by(self, graph: onnx.GraphProto) -> set[str]:
        """The tensors that a subgraph takes from the graphs around it."""
        if id(graph) not in self._captures:
            names = {x for node in graph.node for x in self._reads(node)}
            names.update(each.name for each in graph.output)
            names.difference_update(given_tensors(graph))
            names.difference_update(x for node in graph.node for x in node.output)
            self._captures[id(graph)] = graph, names
        return self._captures[id(graph)][1]


@dataclass(frozen=True)
class Consumers:
    """The nodes of one graph or function, and the names of its outputs."""

    nodes: Sequence[onnx.NodeProto] = ()
    outputs: Sequence[str] = ()

    def need_elements(self, name: str) -> bool:
        """Whether anything reads more of this tensor than its shape."""
        return name in self._read

    @cached_property
    def _read(self) -> frozenset[str]:
        return frozenset((*self.outputs, *_elements_read_by(self.nodes)))


def _elements_read_by(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        if node.domain or node.op_type not in _SHAPE_READERS:
            yield from node.input
        for graph in subgraphs(node):
            yield from (each.name for each in graph.output)
            yield from _elements_read_by(graph.node)
