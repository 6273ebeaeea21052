"""The jobs of a loop without a product: an expression, perhaps after a gather or in a scatter."""

from collections.abc import Sequence

from npu.emulator.jit.calls.vector import copy_work, indexed_work, layout_of, loop_work
from npu.emulator.jit.llvm.target import MAX_LANES, Target
from npu.emulator.jit.looped.grids import VectorGrid
from npu.emulator.jit.looped.jobs import JobBuilder, JobPlan, Part, job_size
from npu.isa import dims
from npu.isa.instructions import Vector
from npu.isa.looped.program import Lookup, TileLoop, Update
from npu.isa.tile import Shape, Tile, merge_axes

# An axis that is shorter is not worth a copy that makes it contiguous.
_LEAST_CONTIGUOUS = 4
# A job's least length on the axis of its vectors, on the other of a transpose, and along windows.
_LEAST_LANES, _LEAST_ACROSS, _LEAST_PIXELS = 4 * MAX_LANES, 2 * MAX_LANES, 14


def strides_of(tile: Tile) -> list[int]:
    """Zero where it broadcasts."""
    return [0 if size == 1 else x for size, x in zip(tile.shape, tile.strides, strict=True)]


def over(tile: Tile, shape: Sequence[int], strides: Sequence[int]) -> Tile:
    """On other axes. It has length one where it broadcasts."""
    sizes = tuple(1 if stride == 0 else size for size, stride in zip(shape, strides, strict=True))
    return tile._replace(shape=sizes, strides=tuple(strides))


def compute(
    job: JobBuilder,
    cpu: Target,
    expression: Vector,
    shape: Shape,
    row_axes: tuple[int, ...],
    parts: Sequence[Part],
    may_stage: bool,
) -> None:
    """`parts` are the inputs and the target. Those that are not contiguous pass through scratch."""
    *inputs, (target, location) = parts
    if _is_copy(expression, [tile for tile, _ in parts]):
        ((source, origin),) = inputs
        job.call(copy_work(cpu, source.broadcast(shape), target), origin, location)
        return
    staged = []
    for number, (tile, home) in enumerate(parts):
        if may_stage and strides_of(tile)[-1] not in (0, 1):
            staged.append(job.dense(tile.dtype, tile.shape))
            if number < len(inputs):
                job.call(copy_work(cpu, tile, staged[-1][0]), home, staged[-1][1])
        else:
            staged.append((tile, home))
    layouts = tuple(layout_of(tile) for tile, _ in staged)
    work = loop_work(cpu, shape, layouts, expression.scalars, expression.steps, row_axes)
    job.call(work, *(home for _, home in staged))
    result, home = staged[-1]
    if home != location:
        job.call(copy_work(cpu, result, target), home, location)


def _is_copy(expression: Vector, tiles: Sequence[Tile]) -> bool:
    source, *others = (tile.dtype for tile in tiles)
    computes = any(step.function != "cast" or step.dtype is not source for step in expression.steps)
    # The VME makes any byte but zero a one.
    return others == [source] and source.kind != "b" and not (computes or expression.scalars)


def vector_plan(loop: TileLoop, cpu: Target) -> JobPlan:
    expression, job = loop.expression, JobBuilder()
    shape, strides, in_row = _in_best_order(loop)
    tiles = [over(x, shape, own) for x, own in zip(loop.tiles, strides, strict=True)]
    last = len(shape) - 1
    least = [1] * len(shape)
    if len(shape) > 3 and in_row[-4:] == (False, True, True, False):
        least[-4] = _LEAST_PIXELS
    for own in strides:
        if own[last] not in (0, 1) and 1 in own:
            least[own.index(1)] = _LEAST_ACROSS
    least[last] = _LEAST_LANES
    cut = [
        n for n, size in enumerate(shape) if dims.may_reach(size, least[n] + 1) and not in_row[n]
    ]
    parts = [job.part(number, tile, cut) for number, tile in enumerate(tiles)]
    sizes = tuple(job_size(cut.index(n)) if n in cut else size for n, size in enumerate(shape))
    row_axes = tuple(axis for axis in range(len(shape)) if in_row[axis])
    may_stage = dims.may_reach(shape[last], _LEAST_CONTIGUOUS)
    compute(job, cpu, expression, sizes, row_axes, parts, may_stage)
    weight = dims.product(size for axis, size in enumerate(shape) if axis not in cut)
    return job.plan(VectorGrid(tuple(shape[n] for n in cut), weight, tuple(least[n] for n in cut)))


def _in_best_order(loop: TileLoop) -> tuple[Shape, tuple[tuple[int, ...], ...], tuple[bool, ...]]:
    """The fewest axes, and last of them the one along which most operands are contiguous."""
    whole = loop.expression
    in_row = [axis in whole.row_axes for axis in range(len(whole.shape))]
    shape, strides, flags = merge_axes(whole.shape, list(map(strides_of, loop.tiles)), in_row)
    order = list(range(len(shape)))
    if not any(flags):
        order.sort(key=lambda axis: -dims.typical(strides[-1][axis]))

    def votes(axis: int) -> tuple[bool, bool, int]:
        steps = [own[axis] for own in strides]
        return (
            1 in steps,
            dims.may_reach(shape[axis], _LEAST_CONTIGUOUS),
            steps.count(0) + steps.count(1),
        )

    order.append(order.pop(order.index(max(reversed(order), key=votes))))
    reordered = [[own[axis] for axis in order] for own in strides]
    return merge_axes(tuple(shape[n] for n in order), reordered, [flags[n] for n in order])


def indexed_plan(loop: TileLoop, head: Lookup | Update, cpu: Target) -> JobPlan:
    """Rows that must be converted pass through scratch."""
    expression, job = loop.expression, JobBuilder()
    shape = expression.shape
    cut = list(range(len(shape)))
    sizes = tuple(1 if size == 1 else job_size(axis) for axis, size in enumerate(shape))
    rest = range(len(loop.head_operands), len(loop.tiles))
    indices, listed = job.part(rest[0] - 1, head.indices, [0, *[None] * len(cut[1:])])
    if isinstance(head, Lookup):
        table, home = job.part(0, head.table, [None, *cut[1:]])
        parts = [job.part(number, loop.tiles[number], cut) for number in rest]
        is_plain = table.dtype is parts[0][0].dtype and len(parts) == 1 and not expression.steps
        rows, location = parts[0] if is_plain else job.dense(table.dtype, sizes)
        work, mover = indexed_work(cpu, table, indices, rows, head.from_end)
        job.call(work, home, listed, location, job.location(mover))
        if not is_plain:
            compute(job, cpu, expression, sizes, (), [(rows, location), *parts], may_stage=False)
    else:
        table, home = job.part(rest[1], expression.target, [None, *cut[1:]])
        rows, location = given = job.part(rest[0], expression.inputs[0], cut)
        if rows.dtype is not table.dtype:
            rows, location = converted = job.dense(table.dtype, sizes)
            compute(job, cpu, expression, sizes, (), [given, converted], may_stage=False)
        rows = rows.broadcast(sizes)
        work, mover = indexed_work(cpu, rows, indices, table, True, True, head.reduction)
        job.call(work, location, listed, home, job.location(mover))
    return job.plan(VectorGrid(shape, 1, (1,) * len(shape), isinstance(head, Update)))
