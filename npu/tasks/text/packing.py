"""Decides how an encoder's texts can share a run, and feeds its packed graph."""

from collections.abc import Sequence
from typing import NamedTuple

from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Fourier, Gather, Reduce, View
from npu.compiler.passes.pack_tokens import in_group, pack_tokens, with_common_axes
from npu.isa import dims
from npu.isa.dtypes import Array

# The most lengths in one run. Each has its own copy of the attention, which every launch must bind.
GROUPS = 8

Feeds = dict[str, Array]


class PackingPlan(NamedTuple):
    shares_groups: bool  # Whether texts of one length can be rows of one batch.
    packed: CompiledModel | None  # For GROUPS groups. Its weights are the encoder's.


def plan_packing(compiled: CompiledModel, output: str, may_pack: bool) -> PackingPlan:
    """With neither a shared group nor a packed model, each text has a run of its own."""
    whole = compiled.graph
    try:
        graph = with_common_axes(Graph(whole.inputs, {output: whole.outputs[output]}))
        # No one program takes every length of a custom kernel or a Fourier transform.
        may_pack &= not (graph.has(Custom) or graph.has(Fourier) or _reduces_batch(graph))
        packed = pack_tokens(graph, GROUPS) if may_pack else None
    except ValueError:  # It has a fixed batch of one, or control flow.
        return PackingPlan(False, None)
    model = None
    if packed:
        model = CompiledModel(packed, compiled.weights, compiled.precision, level=compiled.level)
    return PackingPlan(keeps_rows_independent(_with_full_mask(graph)), model)


def packed_feeds(groups: Sequence[Feeds]) -> Feeds:
    """A group that is not needed has no texts, and costs the card nothing.

    Its length is always the same, since a launch binds only the loops whose lengths have changed.
    """
    empty = {name: tensor[:0, :1] for name, tensor in groups[0].items()}
    filled = [*groups, *[empty] * (GROUPS - len(groups))]
    return {in_group(name, n): x for n, each in enumerate(filled) for name, x in each.items()}


def _reduces_batch(graph: Graph) -> bool:
    """As dynamic quantisation does before every product, which leaves groups little to share."""
    batch = dims.symbol_name(graph.inputs[0].shape[0])
    return any(
        batch in dims.symbols(node.inputs[0].shape[axis])
        for node in graph.nodes
        if isinstance(node.op, Reduce)
        for axis in node.op.axes
    )


def _with_full_mask(graph: Graph) -> Graph:
    """gather(attention_mask, indices)  ->  ones

    With no padding the mask is all ones. transformers reads it by the numbers of its rows, which
    would hide that the rows are independent.
    """
    ones = {graph.named_inputs.get("attention_mask")}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.inputs and node.inputs[0] in ones:
            if isinstance(node.op, Gather):
                b = Builder(node.origin)
                return b.broadcast(b.constant(1, node.dtype), node.shape)
            if isinstance(node.op, View) or node.function == "cast":
                ones.add(node)
        return node.with_inputs(inputs)

    return graph.rewrite(rule)
