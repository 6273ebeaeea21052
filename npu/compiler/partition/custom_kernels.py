"""Cuts a graph at its custom kernels, which have all of LLB and L1 to themselves."""

from collections import defaultdict
from dataclasses import dataclass

from npu.compiler.ir.custom_form import Definition
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph, Node, in_order
from npu.compiler.ir.primitives import Constant, View, fixed
from npu.isa.dtypes import DType


@dataclass(frozen=True)
class Piece:
    """`graph` has no kernels, and computes the whole graph's `outputs` from its `inputs`."""

    graph: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


@dataclass(frozen=True)
class Call:
    """One run of a kernel. `outputs` has a node for each of its results, used or not."""

    kernel: Definition
    sizes: dict[str, int]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def is_weight(node: Node) -> bool:
    """Whether a kernel can read it where it lies."""
    op = node.op
    return isinstance(op, Constant) and op.address is not None and DType.of(op.data) is node.dtype


def cut_at_kernels(graph: Graph) -> list[Piece | Call]:
    """In the order that they run. The graph must have no symbols."""
    free: set[Node] = set()  # Any piece makes these for itself.
    results: defaultdict[object, dict[int, Node]] = defaultdict(dict)
    for node in graph.nodes:
        if node.data is not None or (isinstance(node.op, View) and node.inputs[0] in free):
            free.add(node)
        elif isinstance(op := node.op, Custom):
            siblings = results[op.kernel, op.lengths, node.inputs, node.origin]
            (results[node] if op.position in siblings else siblings)[op.position] = node
    calls = list(map(_call, results.values()))

    ready = set(graph.inputs)
    needs = [[x for x in call.inputs if not is_weight(x)] for call in calls]
    needs.append(list(graph.outputs.values()))
    members = []
    for number, targets in enumerate(needs):
        members.append(in_order(targets, lambda x: () if x in free else x.inputs, ready))
        ready.update(members[-1], *(call.outputs for call in calls[number : number + 1]))

    wanted = {node for targets in needs for node in targets}
    stages: list[Piece | Call] = []
    for number in reversed(range(len(members))):  # What a later one reads, an earlier one gives.
        stages += calls[number : number + 1]
        if outputs := tuple(node for node in members[number] if node in wanted):
            stages.append(piece := _piece(outputs, {*members[number], *free}))
            wanted.update(piece.inputs)
    return stages[::-1]


def _call(used: dict[int, Node]) -> Call:
    first = next(iter(used.values()))
    op = first.op
    assert isinstance(op, Custom)
    outputs = tuple(
        used.get(n) or Node.make(Custom(op.kernel, n, op.lengths), first.inputs, first.origin)
        for n in range(len(op.kernel.arguments) - op.kernel.input_count)
    )
    sizes = dict(zip(op.kernel.symbols, fixed(op.lengths), strict=True))
    return Call(op.kernel, sizes, first.inputs, outputs)


def _piece(outputs: tuple[Node, ...], members: set[Node]) -> Piece:
    own: dict[Node, Node] = {}
    inputs: list[Node] = []
    for node in in_order(outputs, lambda x: x.inputs if x in members else ()):
        if node in members:
            own[node] = node.with_inputs(tuple(own[each] for each in node.inputs))
        else:
            own[node] = node.as_input(f"in{len(inputs)}")
            inputs.append(node)
    results = {str(number): own[node] for number, node in enumerate(outputs)}
    graph = Graph(tuple(own[node] for node in inputs), results)
    return Piece(graph, tuple(inputs), outputs)
