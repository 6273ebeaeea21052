"""Finds a graph's *state*: the inputs that it can update in place, such as a KV cache.

An input is state if the output of the same name is that input after some scatters and reshapes, and
if every other use is a lookup that can be done before the next of those scatters.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from npu.compiler.ir.graph import Graph, Node, in_order, under_views
from npu.compiler.ir.primitives import Gather, PagedAttention, Reshape, Scatter, View


class States(NamedTuple):
    """`order` has all the graph's nodes, with each of the `readers` before the next writer."""

    inputs: Mapping[str, Node] = {}
    writers: frozenset[Node] = frozenset()
    readers: frozenset[Node] = frozenset()
    order: tuple[Node, ...] = ()


NO_STATES = States()


def find_states(graph: Graph) -> States:
    inputs: dict[str, Node] = {}
    following: dict[Node, Node] = {}  # For each version of some state, the next one's scatter.
    for name, given in graph.named_inputs.items():
        if name in graph.outputs and (versions := _versions(graph.outputs[name], given)):
            inputs[name] = given
            following.update(pairwise(versions))
    writers = frozenset(following.values())
    versions_of_all = writers.union(following)
    others = (node for name, node in graph.outputs.items() if name not in inputs)
    if not inputs or any(under_views(node) in versions_of_all for node in others):
        return NO_STATES
    readers: defaultdict[Node | None, list[Node]] = defaultdict(list)  # By the next writer.
    for node in graph.nodes:
        operands = node.inputs[node in writers :] if not isinstance(node.op, View) else ()
        for version in versions_of_all.intersection(map(under_views, operands)):
            if not isinstance(node.op, Gather | PagedAttention):
                return NO_STATES
            readers[following.get(version)].append(node)
    try:
        order = in_order(graph.nodes, lambda node: (*node.inputs, *readers.get(node, ())))
    except ValueError:  # A reader needs what comes after the write that it must precede.
        return NO_STATES
    all_readers = frozenset(node for nodes in readers.values() for node in nodes)
    return States(inputs, writers, all_readers, tuple(order))


def _versions(output: Node, given: Node) -> list[Node]:
    """The input and then each scatter on the way to the output. Empty if that is not all it is."""
    node, scatters = output, []
    while isinstance(node.op, Reshape | Scatter) and not node.half:
        scatters += [node] * isinstance(node.op, Scatter)
        node = node.inputs[0]
    is_update = scatters and node is given and output.type == given.type
    return [given, *reversed(scatters)] if is_update else []
