"""Subgraph extraction: the one way to make a graph of its own from some of a graph's nodes."""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

from npu.compiler.ir.graph import Graph, Node, in_order
from npu.compiler.ir.primitives import ConstantLike, View


class Subgraph(NamedTuple):
    """`graph` computes `outputs` from `inputs`, which are nodes of the original graph."""

    graph: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def rematerialisable(graph: Graph) -> set[Node]:
    """Constants, values of shapes, and views of them. Every subgraph makes its own copy."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_view_of_one = isinstance(node.op, View) and node.inputs[0] in found
        if is_view_of_one or isinstance(node.op, ConstantLike):
            found.add(node)
    return found


def extract(
    outputs: Sequence[Node],
    inputs: Sequence[Node] = (),
    is_inside: Callable[[Node], bool] = lambda _: True,
) -> Subgraph:
    """Copy what `outputs` depend on, back as far as `inputs`.

    A node that is needed but not inside becomes a further input, after the given ones.
    """
    copies = {node: node.as_input(str(number)) for number, node in enumerate(inputs)}
    live_in = list(inputs)
    for node in in_order(outputs, lambda x: x.inputs if is_inside(x) else (), set(inputs)):
        if is_inside(node):
            copies[node] = node.with_inputs(tuple(copies[each] for each in node.inputs))
        else:
            copies[node] = node.as_input(str(len(live_in)))
            live_in.append(node)
    results = {str(number): copies[node] for number, node in enumerate(outputs)}
    graph = Graph(tuple(copies[node] for node in live_in), results)
    return Subgraph(graph, tuple(live_in), tuple(outputs))


def cut(
    partitions: Sequence[Sequence[Node]], live_out: Iterable[Node], copied: Set[Node]
) -> list[Subgraph]:
    """A subgraph for each of the `partitions`, in execution order. Any may copy from `copied`.

    By backward liveness, a partition outputs its nodes that are in `live_out` or that a later
    partition reads.
    """
    live, subgraphs = set(live_out), []
    for nodes in reversed(partitions):
        outputs = [node for node in nodes if node in live]
        subgraphs.append(extract(outputs, (), is_among(set(nodes), copied)))
        live.update(subgraphs[-1].inputs)
    return subgraphs[::-1]


def is_among(nodes: Set[Node], copied: Set[Node]) -> Callable[[Node], bool]:
    """Membership of either set. Their union would cost time for each of many small partitions."""
    return lambda node: node in nodes or node in copied
