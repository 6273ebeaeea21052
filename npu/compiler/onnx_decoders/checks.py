"""What an imported decoder must be, for a sequence's text not to depend on how steps are formed."""

from collections.abc import Collection, Sequence

import numpy as np

from npu.compiler.decoding import step
from npu.compiler.decoding.builder import StepBuilder
from npu.compiler.decoding.chunks import UniformStep
from npu.compiler.ir.flow_builder import PartialGraph
from npu.compiler.ir.folding import fold, literal
from npu.compiler.ir.graph import Graph, Node, in_order
from npu.compiler.ir.primitives import Input, Scatter, fixed
from npu.compiler.lowering.expansion.specialise import specialise
from npu.errors import InputError, ModelError, quoted
from npu.isa import dims
from npu.isa.dtypes import Array, DType

INDICES = (DType.INT32, DType.INT64)
TWO_TOKENS = UniformStep(sequences=1, tokens=2, start=1)


def check_straight_line(imported: PartialGraph, output: Node) -> None:
    graph = imported.finish((), {step.LOGITS: output})
    if control := graph.first_control or next(iter(imported.checks), None):
        raise ModelError(
            f"node {quoted(control.origin)} branches, loops or has a shape that depends on data, "
            "and a step must be one program"
        )


def check_sequences_are_apart(logits: Node) -> None:
    """Reject a result that is made of all the sequences of a step, or of only one."""

    def is_by_sequence(node: Node) -> bool:
        return any("sequences" in dims.symbols(size) for size in node.shape)

    for node in in_order([logits], lambda node: node.inputs):
        is_cache = isinstance(node.op, Scatter) and "cache_blocks" in dims.symbols(node.shape[0])
        if any(map(is_by_sequence, node.inputs)) and not (is_by_sequence(node) or is_cache):
            raise ModelError(
                f"node {quoted(node.origin)} mixes the sequences of a batch, as dynamic "
                "quantisation does, so one caller's text would depend on another's; "
                "use an export with float or MatMulNBits weights"
            )


def check_positions(logits: Node, builder: StepBuilder, pasts: Collection[Node]) -> None:
    """Work out the graph's masks and embeddings of positions for two new tokens, and check them.

    They are the operands that depend on the length of the past and on no token. A mask must treat
    the second token differently for each of the two. An embedding must not depend on the padding.
    """
    by_token, by_length = {builder.tokens, *pasts}, set[Node]()
    operands: dict[Node, None] = {}
    for node in in_order([logits], lambda node: node.inputs):
        if "blocks" in node.symbols or by_length.intersection(node.inputs):
            by_length.add(node)
        if by_token.intersection(node.inputs):
            by_token.add(node)
            operands |= dict.fromkeys(x for x in node.inputs if x not in by_token)
    varying = [x for x in operands if x in by_length]
    short, long = (_values(varying, blocks) for blocks in (1, 2))
    masks = (x for node, x in short.items() if _has_queries_and_keys(node))
    if not any(np.any(x[..., 0, -1] != x[..., 1, -1]) for x in masks if x.shape[-2] == 2):
        raise ModelError(
            "its attention has no causal mask, so it is right for only one new token at a time; "
            "export it again with a current optimum"
        )
    for node, x in short.items():
        y = long.get(node, x)
        if node.dtype.kind == "f" and x.shape == y.shape and x.tobytes() != y.tobytes():
            raise ModelError(
                f"node {quoted(node.origin)} depends on the length of the padded past, so one "
                "caller's text would depend on another's"
            )


def _values(nodes: Sequence[Node], blocks: int) -> dict[Node, Array]:
    """Of those that constant folding can work out."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Input):  # Only `starts` is among their inputs.
            return literal(np.full(fixed(node.shape), TWO_TOKENS.start), node.dtype, node.origin)
        return fold(node.with_inputs(inputs))

    graph = Graph((), {str(number): each for number, each in enumerate(nodes)})
    try:
        graph = specialise(graph, TWO_TOKENS.sizes | {"blocks": blocks}).rewrite(rule)
    except (InputError, ValueError) as error:
        raise ModelError(f"it cannot take two tokens after a padded past: {error}") from None
    found = zip(nodes, (each.data for each in graph.outputs.values()), strict=True)
    return {node: data for node, data in found if data is not None and data.size}


def _has_queries_and_keys(node: Node) -> bool:
    queries, keys = map(dims.symbols, (1, 1, *node.shape)[-2:])
    return "tokens" in queries and "blocks" in keys
