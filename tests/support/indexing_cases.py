"""Random uses of the operators that index, scan and sort. Each is made from a seed and a shape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tests.support.onnx_models import ModelBuilder

_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_TYPES = [np.float32, np.float32, np.float64, np.int32, np.int64, np.uint8]


class Case(NamedTuple):
    """`write(builder, *inputs)` adds the nodes. Without `expected`, ONNX Runtime is the oracle."""

    write: Callable
    arrays: Sequence
    expected: Sequence = ()


def model_of(case):
    """The model, with a symbol of its own for every length, and its feeds."""
    m = ModelBuilder(24)
    names = [
        m.input(f"x{number}", [f"n{number}_{axis}" for axis in range(x.ndim)], x.dtype)
        for number, x in enumerate(case.arrays)
    ]
    outputs = case.write(m, *names)
    model = m.build(*([outputs] if isinstance(outputs, str) else outputs))
    return model, dict(zip(names, case.arrays, strict=True))


def _values(rng, shape, dtype=None):
    """Few distinct ones, so that there are ties and zeros."""
    return rng.integers(-2, 4, shape).astype(dtype or rng.choice(_TYPES))


def _indices(rng, length, shape):
    return rng.integers(-length, max(length, 1), shape)


def _element_indices(rng, shape):
    """An axis, indices for it, and the same as NumPy takes them."""
    axis = int(rng.integers(len(shape)))
    sizes = [size and rng.integers(size // 2 + 1, size + 1) for size in shape]
    sizes[axis] *= 2
    indices = _indices(rng, shape[axis], sizes).astype(rng.choice([np.int32, np.int64]))
    places = list(np.indices(sizes))
    places[axis] = indices
    return axis, indices, tuple(places)


def _scattered(x, places, updates, reduction):
    y = x.copy()
    for at in np.ndindex(places[0].shape):
        place = tuple(each[at] for each in places)
        y[place] = _UFUNCS[reduction](y[place], updates[at]) if reduction != "none" else updates[at]
    return y


def gather_elements(rng, shape):
    x, (axis, indices, places) = _values(rng, shape), _element_indices(rng, shape)
    return Case(lambda m, *x: m.GatherElements(*x, axis=axis), [x, indices], [x[places]])


def scatter_elements(rng, shape):
    x, (axis, indices, places) = _values(rng, shape), _element_indices(rng, shape)
    updates, reduction = _values(rng, indices.shape, x.dtype), rng.choice(["none", *_UFUNCS])
    return Case(
        lambda m, *x: m.ScatterElements(*x, axis=axis, reduction=reduction),
        [x, indices, updates],
        [_scattered(x, places, updates, reduction)],
    )


def _tuples(m, indices, depth):
    """Their length decides the result's rank, so it must be fixed."""
    return m.Reshape(indices, m.Concat(m.Shape(indices, end=-1), [depth], axis=0))


def gather_slices(rng, shape):
    batch = int(rng.integers(len(shape) > 2, 2))
    depth = int(rng.integers(1, max(len(shape) - batch, 2)))
    batch = min(batch, len(shape) - depth - 1)
    outer = (*shape[:batch], 2 * shape[1])
    places = [_indices(rng, size, outer) for size in shape[batch : batch + depth]]
    x = _values(rng, shape)
    return Case(
        lambda m, x, i: m.GatherND(x, _tuples(m, i, depth), batch_dims=batch),
        [x, np.stack(places, -1)],
        [x[(*np.indices(outer)[:batch], *places)]],
    )


def scatter_slices(rng, shape):
    depth, outer = int(rng.integers(1, len(shape) + bool(shape[-1]))), (2, shape[1])
    places = [_indices(rng, size, outer) for size in shape[:depth]]
    x, reduction = _values(rng, shape), rng.choice(["none", "none", "add", "max", "min"])
    updates = _values(rng, outer + shape[depth:], x.dtype)

    def write(m, x, indices, updates):
        """Its table and its result are parts of other layouts."""
        y = m.ScatterND(m.Max(x, x), _tuples(m, indices, depth), updates, reduction=reduction)
        return m.Transpose(m.Concat(x, y, axis=-1))

    expected = np.concatenate([x, _scattered(x, places, updates, reduction)], -1).T
    return Case(write, [x, np.stack(places, -1), updates], [expected])


def cache_update(rng, shape):
    count, mode = int(rng.integers(shape[1] + 1)), rng.choice(["linear", "circular"])
    starts = rng.integers(0, 99 if mode == "circular" else shape[1] - count + 1, shape[0])
    x = _values(rng, shape)
    update, y = _values(rng, (shape[0], count, *shape[2:]), x.dtype), x.copy()
    y[np.arange(shape[0])[:, None], (starts[:, None] + np.arange(count)) % (shape[1] or 1)] = update
    return Case(lambda m, *x: m.TensorScatter(*x, axis=1, mode=mode), [x, update, starts], [y])


def cumulative_sum(rng, shape):
    axis = np.array(rng.integers(-len(shape), len(shape)))
    flags = {name: int(rng.integers(2)) for name in ("exclusive", "reverse")}
    x = _values(rng, shape, rng.choice([np.float32, np.int64]))
    return Case(lambda m, x, a: [m.CumSum(x, each, **flags) for each in (a, axis)], [x, axis])


def other_scans(rng, shape):
    axis, x = int(rng.integers(len(shape))), rng.uniform(0.9, 1.1, shape).astype(np.float32)

    def write(m, x):
        m.opset = 29
        return m.CumProd(x, axis), m.LogCumSumExp(m.Mul(x, 200.0), axis=axis)

    return Case(write, [x], [np.cumprod(x, axis), np.logaddexp.accumulate(x * 200, axis)])


def top_k(rng, shape):
    axis, largest, x = int(rng.integers(len(shape))), int(rng.integers(2)), _values(rng, shape)
    k = rng.integers(min(shape[axis], 1), shape[axis] + 1)
    order = np.argsort(x * (-1.0 if largest else 1.0), axis, stable=True).take(range(k), axis)
    return Case(
        lambda m, x, k: m.TopK(x, m.Reshape(k, [1]), axis=axis, largest=largest, outputs=2),
        [x, np.array(k)],
        [np.take_along_axis(x, order, axis), order],
    )


def unique(rng, shape):
    x = _values(rng, shape, rng.choice([np.float32, np.int64]))
    options = {"sorted": int(rng.integers(2))}
    if x.size and rng.integers(2):
        x, options["axis"] = x.repeat(2, 0), 0
    return Case(lambda m, x: m.Unique(x, outputs=4, **options), [x])


def selection(rng, shape):
    axis, x = int(rng.integers(len(shape))), _values(rng, shape)
    keep = rng.random(rng.integers(shape[axis] + 1)) < 0.6
    return Case(
        lambda m, x, keep: (m.NonZero(x), m.Compress(x, keep, axis=axis)),
        [x, keep],
        [np.array(np.nonzero(x)), np.compress(keep, x, axis)],
    )


def masks(rng, shape):
    x, upper = _values(rng, shape, np.int64), int(rng.integers(2))
    k, axis = np.array(rng.integers(-3, 4)), int(rng.integers(-len(shape), len(shape)))

    def write(m, x, k):
        return m.Trilu(x, k, upper=upper), m.OneHot(x, m.Add(m.Abs(k), 1), [0.5, 2.0], axis=axis)

    return Case(write, [x, k])


def reversed_sequences(rng, shape):
    time, x = int(rng.integers(2)), _values(rng, shape)
    lengths = rng.integers(0, shape[time] + 1, shape[1 - time])
    y = x.swapaxes(1, time).copy()
    for row, length in zip(y, lengths, strict=True):
        row[:length] = row[:length][::-1].copy()
    return Case(
        lambda m, *x: m.ReverseSequence(*x, time_axis=time, batch_axis=1 - time),
        [x, lengths],
        [y.swapaxes(1, time)],
    )


CASES = [
    *(gather_elements, scatter_elements, gather_slices, scatter_slices, cache_update),
    *(cumulative_sum, other_scans, top_k, unique, selection, masks, reversed_sequences),
]
