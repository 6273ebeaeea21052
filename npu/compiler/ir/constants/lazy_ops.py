"""NumPy's operations for lazy tensors. Each maps a box of its result to boxes of its operands."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npu.compiler.ir.constants.lazy import CHUNK_ELEMENTS, Box, Lazy, Tensor, boxes, shape_of
from npu.isa import functions
from npu.isa.dtypes import Array
from npu.isa.tile import Shape, dense_strides


def mapped(function: Callable[..., Array], dtype: np.dtype[Any], *operands: Tensor) -> Tensor:
    """An elementwise function, as `dtype`. Operands have one rank, and broadcast."""

    def apply(*values: Tensor) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(*values)).astype(dtype, copy=False)

    def compute(box: Box) -> Array:
        return apply(*(x[_broadcast(box, x.shape)] for x in operands))

    if not any(isinstance(x, Lazy) for x in operands):
        return apply(*operands)
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return Lazy(shape, dtype, _largest(operands).strides, compute, _depth(*operands))


def converted(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return x if x.dtype == dtype else mapped(np.asarray, dtype, x)


def reduced(function: str, x: Tensor, axes: tuple[int, ...]) -> Array:
    """Computed at once, chunk by chunk, so its result must not depend on the order."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    result = functions.reduce(function, np.empty((0, *shape), x.dtype), (0,))[0]
    for box in boxes(x):
        part = result[_broadcast(box, shape)]
        functions.REDUCTIONS[function](part, functions.reduce(function, x[box], axes), out=part)
    return np.asarray(result)


def transposed(x: Tensor, order: Sequence[int]) -> Lazy:
    def compute(box: Box) -> Array:
        own = tuple(box[order.index(axis)] for axis in range(len(order)))
        return np.ascontiguousarray(x[own]).transpose(order)

    shape, strides = tuple(x.shape[axis] for axis in order), [x.strides[axis] for axis in order]
    return Lazy(shape, x.dtype, strides, compute, _depth(x))


def sliced(x: Tensor, axis: int, positions: range) -> Lazy:
    def compute(box: Box) -> Array:
        wanted = positions[box[axis]]
        low, high = sorted((wanted[0], wanted[-1]))
        steps = (*(slice(None),) * axis, slice(None, None, wanted.step))
        return x[_with(box, axis, low, high + 1)][steps]

    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    return Lazy(shape, x.dtype, x.strides, compute, _depth(x))


def concatenated(parts: Sequence[Tensor], axis: int) -> Lazy:
    def compute(box: Box) -> Array:
        pieces, start, stop = [], box[axis].start, box[axis].stop
        for part in parts:
            length = part.shape[axis]
            if (low := max(start, 0)) < (high := min(stop, length)):
                pieces.append(part[_with(box, axis, low, high)])
            start, stop = start - length, stop - length
        return np.concatenate(pieces, axis)

    lead, total = _largest(parts), sum(part.shape[axis] for part in parts)
    shape = (*lead.shape[:axis], total, *lead.shape[axis + 1 :])
    return Lazy(shape, lead.dtype, lead.strides, compute, _depth(*parts))


def gathered(table: Tensor, indices: Tensor) -> Lazy:
    """`table[indices]`, for indices that are in range."""
    rank = len(indices.shape)

    def compute(box: Box) -> Array:
        rows = np.asarray(indices[box[:rank]], np.int64) % table.shape[0]
        low, high = int(rows.min()), int(rows.max())
        return np.asarray(table[(slice(low, high + 1), *box[rank:])][rows - low])

    outer = [table.strides[0] * each / indices.dtype.itemsize for each in indices.strides]
    shape, strides = (*indices.shape, *table.shape[1:]), [*outer, *table.strides[1:]]
    return Lazy(shape, table.dtype, strides, compute, _depth(table, indices))


def reshaped(x: Tensor, shape: Shape) -> Lazy:
    """A reshape regroups runs of adjacent axes. In each run, a box lies within one flat range.

    So a box is a strided view of its *cover*, the least box of `x` that holds those ranges.
    """
    old, new = dense_strides(x.shape), dense_strides(shape)
    units = set(old) & set(new)  # The stride of the last axis of each run.
    old_runs, new_runs = _runs(old, units), _runs(new, units)

    def compute(box: Box) -> Array:
        cover, starts, loose = list(box[:1]) * len(old), {}, []
        for unit, axes in new_runs.items():
            first = sum(box[axis].start * new[axis] for axis in axes)
            last = sum((box[axis].stop - 1) * new[axis] for axis in axes)
            elements = 1
            for axis in old_runs[unit]:
                low, high = (each // old[axis] % x.shape[axis] for each in (first, last))
                cover[axis] = slice(low, high + 1) if elements == 1 else slice(0, x.shape[axis])
                elements *= cover[axis].stop - cover[axis].start
            starts[unit] = first - sum(cover[axis].start * old[axis] for axis in old_runs[unit])
            if elements > math.prod(box[axis].stop - box[axis].start for axis in axes):
                loose += [axis for axis in axes if box[axis].stop - box[axis].start > 1]
        if loose and math.prod(shape_of(tuple(cover))) > 4 * CHUNK_ELEMENTS:
            return in_halves(box, loose[0])

        data = np.ascontiguousarray(x[tuple(cover)])
        dense, offset, strides = dense_strides(data.shape), 0, [0] * len(shape)
        for unit, axes in new_runs.items():
            step_bytes = dense[old_runs[unit][-1]] * data.itemsize
            offset += starts[unit] // unit * step_bytes
            for axis in axes:
                strides[axis] = new[axis] // unit * step_bytes
        return np.ndarray(shape_of(box), data.dtype, data.reshape(-1), offset, strides)

    def in_halves(box: Box, axis: int) -> Array:
        result = np.empty(shape_of(box), x.dtype)
        start, length = box[axis].start, result.shape[axis]
        for low, high in ((0, length // 2), (length // 2, length)):
            half = compute(_with(box, axis, start + low, start + high))
            result[(*(slice(None),) * axis, slice(low, high))] = half
        return result

    strides = [0.0] * len(shape)
    for unit, axes in new_runs.items():
        nearest = min((abs(x.strides[a]) for a in old_runs[unit] if x.shape[a] > 1), default=0)
        for axis in axes:
            strides[axis] = nearest * new[axis] / unit
    return Lazy(shape, x.dtype, strides, compute, _depth(x))


def _runs(strides: Sequence[int], units: set[int]) -> dict[int, list[int]]:
    runs = defaultdict(list)
    for axis, stride in enumerate(strides):
        runs[max(unit for unit in units if unit <= stride)].append(axis)
    return runs


def _with(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def _broadcast(box: Box, shape: Shape) -> Box:
    return tuple(slice(0, 1) if size == 1 else each for each, size in zip(box, shape, strict=True))


def _largest(operands: Sequence[Tensor]) -> Tensor:
    return max(operands, key=lambda x: (x.size, isinstance(x, Lazy)))


def _depth(*operands: Tensor) -> int:
    return 1 + max((x.depth for x in operands if isinstance(x, Lazy)), default=0)
