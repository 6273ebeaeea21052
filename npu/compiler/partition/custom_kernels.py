"""Cuts a graph at its custom kernels, which have all of LLB and L1 to themselves."""

from collections import defaultdict
from dataclasses import dataclass

from npu.compiler.ir.custom_form import Definition
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph, Node, in_order
from npu.compiler.ir.primitives import Constant, fixed
from npu.compiler.partition.subgraphs import Subgraph, cut, rematerialisable
from npu.isa.dtypes import DType
from npu.isa.tile import Tile


@dataclass(frozen=True)
class Call:
    """One call of a custom kernel. `outputs` has a node for each of its results, used or not."""

    kernel: Definition
    sizes: dict[str, int]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def weight_tile(node: Node) -> Tile | None:
    """Its tile, if a custom kernel can read it straight from the weights."""
    op = node.op
    if isinstance(op, Constant) and op.address is not None and DType.of(op.data) is node.dtype:
        return op.tile
    return None


def cut_at_kernels(graph: Graph) -> list[Subgraph | Call]:
    """The calls and the subgraphs between, in execution order. The graph must have no symbols."""
    copied = rematerialisable(graph)
    results: defaultdict[object, dict[int, Node]] = defaultdict(dict)
    for node in graph.nodes:
        if isinstance(op := node.op, Custom):
            siblings = results[op.kernel, op.lengths, node.inputs, node.origin]
            (results[node] if op.position in siblings else siblings)[op.position] = node
    calls = list(map(_call, results.values()))

    ready = set(graph.inputs)
    needs = [[x for x in call.inputs if not weight_tile(x)] for call in calls]
    needs.append(list(graph.outputs.values()))
    members = []
    for number, targets in enumerate(needs):
        members.append(in_order(targets, lambda x: () if x in copied else x.inputs, ready))
        ready.update(members[-1], *(call.outputs for call in calls[number : number + 1]))

    subgraphs = cut(members, (node for targets in needs for node in targets), copied)
    stages: list[Subgraph | Call] = []
    for number, subgraph in enumerate(subgraphs):
        if subgraph.outputs:
            stages.append(subgraph)
        stages += calls[number : number + 1]
    return stages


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
