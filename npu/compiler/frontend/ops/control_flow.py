"""If, Loop and Scan."""

from collections.abc import Iterator, Sequence

from npu.compiler.frontend.common.indices import reversed_if
from npu.compiler.frontend.context import Context, ShapeOnly, Value, normal_axis, operator
from npu.compiler.ir.flow_builder import Iteration
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType

_NO_LIMIT = 2**63 - 1


@operator("If")
def if_(b: Context, condition: Node) -> list[Value]:
    if_true, if_false = b.required("then_branch"), b.required("else_branch")
    shapes_only = set()

    def keep_only_shapes(first: list[Node], second: list[Node]) -> None:
        for position, (x, y) in enumerate(zip(first, second, strict=False)):
            if x.rank != y.rank and not b.needs_elements(position):
                shapes_only.add(position)
                first[position], second[position] = b.sizes(x.shape), b.sizes(y.shape)

    arms = (lambda: b.import_graph(if_true), lambda: b.import_graph(if_false))
    results = b.branch(condition, *arms, keep_only_shapes)
    return [ShapeOnly(x) if n in shapes_only else x for n, x in enumerate(results)]


@operator("Loop")
def loop(
    b: Context, limit: Node | None = None, condition_in: Node | None = None, *initial: Node
) -> list[Node]:
    graph = b.required("body")
    if not all(isinstance(each, Node) for each in initial):
        raise ValueError("a sequence that a loop carries is not supported")

    def body(number: Node, state: Sequence[Node], _: Sequence[Node]) -> Iteration:
        condition, *outputs = b.import_graph(graph, number, b.constant(True, DType.BOOL), *state)
        return Iteration(outputs[: len(state)], outputs[len(state) :], condition)

    state, stacks = b.loop(limit or b.sizes(_NO_LIMIT), initial, body, (), condition_in)
    return state + stacks


@operator("Scan")
def scan(b: Context, *operands: Node | None) -> list[Node]:
    tensors = [each for each in operands if each is not None]
    if b.opset >= 9:
        return _scan(b, tensors, "scan_input_directions")
    if operands[0] is not None:
        raise ValueError("sequence_lens is not supported")

    def item(_: Node, __: Sequence[Node], rows: Sequence[Node]) -> Iteration:
        return Iteration((), _scan(b, rows, "directions"))

    # In opset 8, every operand has a batch axis in front.
    return b.loop(b.sizes(tensors[0].shape[0]), (), item, tensors)[1]


def _scan(b: Context, operands: Sequence[Node], directions: str) -> list[Node]:
    graph, count = b.required("body"), b.required("num_scan_inputs")
    if not 0 < count <= len(operands):
        raise ValueError(f"it cannot scan {count} of {len(operands)} inputs")
    initial, given = operands[:-count], operands[-count:]

    def layouts(tensors: Sequence[Node], *names: str) -> Iterator[tuple[Node, int, int]]:
        """Each tensor with its axis and its direction, which these two attributes list."""
        axes, backwards = (b.attribute(name) or [0] * len(tensors) for name in names)
        return zip(tensors, axes, backwards, strict=True)

    scanned = [
        reversed_if(b, b.move_axis(x, normal_axis(axis, x.rank), 0), back)
        for x, axis, back in layouts(given, "scan_input_axes", directions)
    ]

    def body(_: Node, state: Sequence[Node], items: Sequence[Node]) -> Iteration:
        outputs = b.import_graph(graph, *state, *items)
        return Iteration(outputs[: len(state)], outputs[len(state) :])

    state, stacks = b.loop(b.sizes(scanned[0].shape[0]), initial, body, scanned)
    return state + [
        b.move_axis(reversed_if(b, x, back), 0, normal_axis(axis, x.rank))
        for x, axis, back in layouts(stacks, "scan_output_axes", "scan_output_directions")
    ]
