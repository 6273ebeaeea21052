"""NonMaxSuppression: a loop in which every class of every image picks its next box at once."""

from collections.abc import Sequence

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.frontend.ops.positions import flattened, positions_on, rows_at
from npu.compiler.ir.flow_builder import Trip
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import DType


@operator("NonMaxSuppression")
def non_max_suppression(
    b: Context,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    most_overlap: Node | None = None,
    least_score: Node | None = None,
) -> Node:
    if (boxes.rank, scores.rank) != (3, 3) or dims.differ(boxes.shape[2], 4):
        raise ValueError(f"{boxes.type} and {scores.type} are not boxes and their scores")
    edges = _edges(b, boxes, b.attribute("center_point_box", 0))
    alive = b.apply("lt", least_score, scores) if least_score else b.apply("eq", scores, scores)

    def body(_: Node, state: Sequence[Node], __: Sequence[Node]) -> Trip:
        chosen, left = _pick(b, scores, state[0], edges, most_overlap or 0.0)
        return Trip([left], [chosen], _any(b, left))

    _, (chosen,) = b.loop(most or b.sizes(0), [alive], body, starts=_any(b, alive))
    chosen = b.move_axis(b.squeeze(chosen, [3]), 0, -1)  # (images, classes, trips)
    places = b.transpose(b.call("NonZero", b.apply("le", 0, chosen)), (1, 0))
    numbers = b.call("GatherND", chosen, places)
    return b.concat([b.slice(places, 1, 0, 2), b.reshape(numbers, (*numbers.shape, 1))], 1)


def _any(b: Context, x: Node) -> Node:
    return b.reduce("max", x, range(x.rank))


def _edges(b: Context, boxes: Node, centred: bool) -> list[Node]:
    """The low and the high edge on one axis, then on the other. Each is (images, 1, boxes)."""
    rows = b.transpose(boxes, (0, 2, 1))
    edges = []
    for axis in range(2):
        first, second = (b.slice(rows, 1, axis + offset, 1) for offset in (0, 2))
        if centred:
            edges += [b.sub(first, b.mul(second, 0.5)), b.add(first, b.mul(second, 0.5))]
        else:
            edges += [b.apply("min", first, second), b.apply("max", first, second)]
    # Doubles are never stored as FP16, which would move the edges by pixels.
    return [b.cast(each, DType.FP64) for each in edges]


def _pick(
    b: Context, scores: Node, alive: Node, edges: Sequence[Node], most_overlap: Node | float
) -> tuple[Node, Node]:
    """Each class's best box that is alive, or -1; and the boxes that stay alive beside it."""
    count = scores.shape[2]
    numbers, wide = positions_on(b, scores.shape, 2), b.cast(scores, DType.FP64)
    top = b.reduce("max", b.apply("select", alive, wide, float("-inf")), [2])
    is_top = b.apply("and", alive, b.apply("eq", wide, top))
    first = b.reduce("min", b.apply("select", is_top, numbers, b.sizes(count)), [2])
    found = b.apply("lt", first, b.sizes(count))
    starts = b.mul(positions_on(b, scores.shape, 0), b.sizes(count))
    rows = b.add(b.apply("select", found, first, 0), starts)
    own = [rows_at(b, flattened(b, each), rows) for each in edges]
    overlap = _overlap(b, *([b.cast(each, scores.dtype) for each in x] for x in (own, edges)))
    beaten = b.apply("or", b.apply("lt", most_overlap, overlap), b.apply("eq", numbers, first))
    return b.apply("select", found, first, -1), b.apply("and", alive, b.apply("not", beaten))


def _overlap(b: Context, first: Sequence[Node], second: Sequence[Node]) -> Node:
    """Intersection over union. It is NaN for two empty boxes, which then do not beat each other."""

    def area(edges: Sequence[Node]) -> Node:
        height, width = (b.apply("max", b.sub(edges[n + 1], edges[n]), 0) for n in (0, 2))
        return b.mul(height, width)

    inner = zip(("max", "min", "max", "min"), first, second, strict=True)
    shared = area([b.apply(*each) for each in inner])
    return b.div(shared, b.sub(b.add(area(first), area(second)), shared))
