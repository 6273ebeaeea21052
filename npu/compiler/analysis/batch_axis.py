"""Whether the rows of a batch are independent, as dynamic batching and data parallelism need."""

import math
import re

from npu.compiler.custom.rows import batch_symbols
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph, Node, under_views
from npu.compiler.ir.primitives import (
    Concat,
    Fourier,
    Gather,
    Iota,
    PagedAttention,
    Reshape,
    Scan,
    Scatter,
    Sizes,
    Slice,
    Sort,
)
from npu.errors import quoted
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

_INDEX_TYPES = (DType.INT32, DType.INT64)
_MAX_BOUND_DEPTH = 4


def keeps_rows_independent(graph: Graph) -> bool:
    """Whether row i of each output is certain to depend on row i of the inputs alone."""
    return why_rows_may_mix(graph) is None


def why_rows_may_mix(graph: Graph) -> str | None:
    """Why the rows cannot be proved independent, or None if they can.

    Every tensor that is computed from the inputs must have the batch on one axis, with each row's
    elements together and in order. Reducing or contracting that axis would lose it.
    """
    if control := graph.first_control:
        return f"node {quoted(control.origin)} needs the host during a run"
    if not (inputs := graph.named_inputs):
        return "it has no inputs"
    name, first = next(iter(inputs.items()))
    if not first.shape or dims.symbol_name(first.shape[0]) is None:
        return f"the first axis of input {quoted(name)} is not of a free length"
    if mixer := _first_row_mixing_node(graph, first.shape[0]):
        return f"node {quoted(mixer.origin)} may mix its rows, or depend on their number"
    for role, nodes in (("input", inputs), ("output", graph.outputs)):
        for name, node in nodes.items():
            if node.shape[:1] != first.shape[:1]:
                return f"{role} {quoted(name)} does not have the batch as its first axis"
    return None


def _first_row_mixing_node(graph: Graph, batch: Dim) -> Node | None:
    mention = re.compile(rf"\b{batch}\b")

    def uses_batch(dim: Dim) -> bool:
        return bool(mention.search(repr(dim)))

    def is_whole_rows(dim: Dim) -> bool:
        return not uses_batch(dim // batch) and dim // batch * batch == dim

    axis_of: dict[Node, int] = {}
    lookups = _lookups_within_rows(graph, batch)
    for node in graph.nodes:
        axes = [axis for axis, size in enumerate(node.shape) if uses_batch(size)]
        if len(axes) > 1 or not all(is_whole_rows(node.shape[axis]) for axis in axes):
            return node
        if axes:
            axis_of[node] = axes[0]
        elif any(each in axis_of for each in node.inputs):
            return node
        match node.op:
            case Sizes(values) if any(map(uses_batch, values)):
                return node
            case Slice(_, start, _, step) if uses_batch(start) or uses_batch(step):
                return node
        if axes and node not in lookups and _moves_rows(node, axis_of, batch):
            return node
    return None


def _moves_rows(node: Node, axis_of: dict[Node, int], batch: Dim) -> bool:
    """Whether a node that has a batch axis takes some row's values from another position."""
    match node.op:
        case Iota():
            return True
        case Slice(axis) | Concat(axis) | Scan(_, axis):
            return axis == axis_of[node]
        case Gather():
            return axis_of.get(node.inputs[0]) == 0
        case Scatter():
            return axis_of[node] == 0 or node.inputs[1] in axis_of
        case PagedAttention():
            return node.inputs[1] in axis_of
        case Sort():
            return axis_of[node] == node.rank - 1
        case Fourier():
            return axis_of[node] >= node.rank - 2
        case Custom(kernel):
            is_verified = dims.symbol_name(batch) in batch_symbols(kernel)
            return not is_verified or any(map(axis_of.get, (node, *node.inputs)))
        case Reshape():
            (x,) = node.inputs
            before = x in axis_of and dims.product(x.shape[: axis_of[x]])
            return before != dims.product(node.shape[: axis_of[node]])
    return False


def _lookups_within_rows(graph: Graph, batch: Dim) -> set[Node]:
    """The gathers `flat[row * width + column]`, with `0 <= column < width`, and their row numbers.

    Each row reads only its own elements, as in the traversal of a tree. The set is empty if the
    row numbers have any other use.
    """
    gathers: set[Node] = set()
    positions: set[Node] = set()  # What depends on where a row is in its batch.
    for node in graph.nodes:
        if isinstance(node.op, Gather) and (steps := _own_row_addressing(node, batch)):
            gathers.add(node)
            positions.update(steps)
    allowed = gathers | positions
    escapes = any(x in positions for n in graph.nodes if n not in allowed for x in n.inputs)
    escapes = escapes or any(under_views(node.inputs[0]) in positions for node in gathers)
    return set() if escapes or positions.intersection(graph.outputs.values()) else allowed


def _own_row_addressing(gather: Node, batch: Dim) -> list[Node]:
    """The nodes from the row numbers to its indices, if they keep within each row."""
    table, indices = gather.inputs
    width, steps = table.shape[0] // batch, [indices]
    while isinstance(steps[-1].op, Reshape):
        steps.append(steps[-1].inputs[0])
    if not isinstance(width, int) or steps[-1].function != "add" or steps[-1].shape[:1] != (batch,):
        return []
    starts, columns = steps[-1].inputs
    if starts.function != "mul" or starts.shape[:1] != (batch,) or _largest(columns) >= width:
        return []
    if not _smallest_constant(starts.inputs[1]) == _largest(starts.inputs[1]) == width:
        return []
    steps += starts, starts.inputs[0]
    while isinstance(steps[-1].op, Reshape) or steps[-1].function == "cast":
        if steps[-1].dtype not in _INDEX_TYPES:
            return []
        steps.append(steps[-1].inputs[0])
    return steps if steps[-1].op == Iota(batch) else []


def _smallest_constant(node: Node) -> float:
    data = under_views(node).data
    return -math.inf if data is None or not data.size else float(data.min())


def _largest(node: Node, depth: int = 0) -> float:
    """An upper bound on integers that are never negative, or infinity if they may be."""
    node = under_views(node)
    if node.dtype not in _INDEX_TYPES or depth > _MAX_BOUND_DEPTH:
        return math.inf
    if (data := node.data) is not None:
        return float(data.max(initial=0)) if data.min(initial=0) >= 0 else math.inf
    if node.function not in ("and", "min", "cast"):
        return math.inf
    bounds = [_largest(each, depth + 1) for each in node.inputs]
    is_safe = node.function == "and" or max(bounds) < 1 << 31
    return min(bounds) if is_safe else math.inf
