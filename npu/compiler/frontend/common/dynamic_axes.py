"""An `axes` operand that is known only at run time, and run-time assertions.

Ranks are static, so the choice of axes becomes data-dependent lengths: a 0 or 1 flag for each axis.
"""

from collections.abc import Sequence

from npu.compiler.frontend.context import Context
from npu.compiler.ir.control import Refusal
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import MAX_RANK, Iota
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType


def checked(b: Context, x: Node, valid: Node, problem: str) -> Node:
    """`x`, unless some element of `valid` is false: then the compilation or the run fails."""
    valid = b.reduce("min", valid, range(valid.rank))
    if valid.data is not None and not valid.data.all():
        raise ValueError(problem)
    refusal = Refusal(problem, x.dtype, (0,) * x.rank)
    return b.branch(valid, lambda: [x], lambda: [b.emit(refusal)])[0]


def count_of(x: Node, role: str) -> int:
    """The static length of a list that has one or two values for each axis."""
    if not isinstance(count := dims.product(x.shape), int) or count > 2 * MAX_RANK:
        raise ValueError(f"the number of {role} must be fixed and small, but they are {x.type}")
    return count


def are_from_data(axes: Node) -> bool:
    return axes.data is None and count_of(axes, "axes") > 0


def axis_matrix(b: Context, axes: Node, rank: int) -> Node:
    """`axes`, one-hot encoded: a row for each, with a column for each axis of the tensor."""
    axes = b.cast(b.reshape(axes, (count_of(axes, "axes"), 1)), DType.INT64)
    axes = b.apply("select", b.apply("lt", axes, 0), b.add(axes, rank), axes)
    matrix = b.cast(b.apply("eq", axes, b.emit(Iota(rank))), DType.INT64)
    in_range = b.apply("eq", b.reduce("add", matrix, [1]), 1)
    distinct = b.apply("le", b.reduce("add", matrix, [0]), 1)
    problem = f"its axes must differ, and be in range for rank {rank}"
    return checked(b, matrix, b.apply("and", in_range, distinct), problem)


def for_every_axis(b: Context, matrix: Node, values: Node, default: int) -> Node:
    """From a value for each row of an `axis_matrix` to one for each axis."""
    placed = b.reduce("add", b.mul(matrix, b.reshape(values, (matrix.shape[0], 1))), [0])
    is_named = b.cast(b.reduce("add", matrix, [0]), DType.BOOL)
    return b.reshape(b.apply("select", is_named, placed, default), matrix.shape[1:])


def axis_flags(b: Context, axes: Node, rank: int) -> list[Dim]:
    """For each axis, one if `axes` names it, and else zero."""
    return b.lengths(b.reduce("add", axis_matrix(b, axes, rank), [0]), "axes")


def without_flagged(b: Context, x: Node, flags: Sequence[Dim], count: int) -> Node:
    """Drop the `count` axes that are flagged, which must be of length one."""
    sizes = [
        _chosen([(x.shape[a], _lands_on(flags, a, place)) for a in range(place, place + count + 1)])
        for place in range(x.rank - count)
    ]
    return b.reshape(x, sizes)


def with_flagged(b: Context, x: Node, flags: Sequence[Dim]) -> Node:
    """Insert an axis of length one at each place that is flagged."""
    sizes = [
        _chosen([(1, flag), *((n, _lands_on(flags, axis, at)) for at, n in enumerate(x.shape))])
        for axis, flag in enumerate(flags)
    ]
    return b.reshape(x, sizes)


def _lands_on(flags: Sequence[Dim], axis: int, place: int) -> Dim:
    """One if `axis` is at `place` once the flagged axes are gone, and else zero."""
    if place > axis:
        return 0
    return dims.minimum(1 - flags[axis], dims.equal(axis - sum(flags[:axis]), place))


def _chosen(options: Sequence[tuple[Dim, Dim]]) -> Dim:
    """The one length whose flag is set. As a maximum, so that products of these stay short."""
    return dims.maximum(sum(length * flag for length, flag in options), 0)
