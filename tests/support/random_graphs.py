"""Seeded random ONNX graphs with awkward sizes."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.support.onnx_models import ModelBuilder, oracle

# One, primes, and both sides of a vector's and a panel's width.
SIZES = (1, 1, 2, 3, 5, 7, 13, 16, 17, 31, 32, 33, 67, 131)


class RandomGraph:
    """A chain of layers with skips. Each keeps its values near one, so errors stay comparable."""

    def __init__(self, seed, shape=None, layers=8, max_elements=60_000, kinds=()):
        self._rng = np.random.default_rng(seed)
        self._max_elements = max_elements
        self._m = ModelBuilder(opset=19)
        self._earlier = []
        self.feeds = {}
        shape = shape or self._shape()
        x = self._input(shape)
        names = [f"_layer_{kind}" for kind in kinds] or dir(self)
        kinds = [getattr(self, name) for name in names if name.startswith("_layer_")]
        while len(self._earlier) < layers:
            if result := self._pick(kinds)(x, shape):
                self._earlier.append((x, shape))
                x, shape = result[0], [int(size) for size in result[1]]
        self.outputs = list(dict.fromkeys(self._results(x, shape)))
        self.model = self._m.build(*self.outputs)

    def _results(self, x, shape):
        return [x, self._pick(self._earlier[1:])[0]]

    def _pick(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _shape(self):
        while True:
            shape = [self._pick(SIZES) for _ in range(self._pick([1, 2, 3, 3, 4, 4, 4]))]
            if self._fits(shape):
                return shape

    def _fits(self, shape):
        return 0 < math.prod(shape) <= self._max_elements

    def _values(self, shape, scale=1.0):
        return np.asarray(self._rng.standard_normal(shape) * scale, np.float32)

    def _input(self, shape, scale=1.0):
        """Some axes are symbolic, each under a name of its own."""
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self._values(shape, scale)
        declared = [self._pick([size, size, f"{name}_{axis}"]) for axis, size in enumerate(shape)]
        return self._m.input(name, declared)

    def _operand(self, shape, scale=1.0):
        return self._pick([self._values, self._values, self._input])(shape, scale)

    def _axis(self, shape):
        return int(self._rng.integers(len(shape)))

    def _layer_activation(self, x, shape):
        op = self._pick(["Relu", "Tanh", "Erf", "Sigmoid", "Abs", "Neg", "LeakyRelu", "HardSwish"])
        return self._m.node(op, x), shape

    def _layer_broadcast(self, x, shape):
        other = [self._pick([1, size, size]) for size in shape[self._axis(shape) :]]
        operands = [x, self._operand(other)][:: self._pick([1, -1])]
        return self._m.node(self._pick(["Add", "Sub", "Mul", "Max"]), *operands), shape

    def _layer_skip(self, x, shape):
        alike = [name for name, other in self._earlier if other == shape]
        return alike and (self._m.Add(self._m.Mul(self._pick(alike), 0.4), x), shape)

    def _layer_matmul(self, x, shape):
        columns = self._pick(SIZES)
        batch = self._pick([[], [self._pick([1, size, size]) for size in shape[:-2]]])
        right = [*batch, shape[-1], columns]
        if self._fits([*shape[:-1], columns]) and self._fits(right):
            product = self._m.MatMul(x, self._operand(right, shape[-1] ** -0.5))
            return product, [*shape[:-1], columns]
        return None

    def _window(self, shape):
        """Attributes for a window, and the lengths that it gives."""
        space = shape[2:]
        sizes, steps, gaps = (
            [self._pick(c) for _ in space] for c in ([1, 2, 3], [1, 2], [1, 1, 2])
        )
        pads = [int(self._rng.integers(size)) for size in sizes * 2]
        padded = np.add(space, pads[: len(space)]) + pads[len(space) :]
        lengths = (padded - np.multiply(np.subtract(sizes, 1), gaps) - 1) // steps + 1
        attributes = {"kernel_shape": sizes, "strides": steps, "dilations": gaps, "pads": pads}
        usable = space and min(lengths) > 0 and min(np.subtract(space, gaps)) >= 0
        return (attributes, list(lengths)) if usable else (None, None)

    def _layer_convolution(self, x, shape):
        attributes, lengths = self._window(shape) if len(shape) > 2 else (None, None)
        if not attributes:
            return None
        groups = self._pick([1, 1, shape[1], math.gcd(shape[1], 6)])
        filters = groups * self._pick(SIZES if groups == 1 else [1, 1, 3])
        weights = [filters, shape[1] // groups, *attributes["kernel_shape"]]
        result = [shape[0], filters, *lengths]
        if not self._fits(result) or not self._fits(weights):
            return None
        operands = self._values(weights, math.prod(weights[1:]) ** -0.5), self._values([filters])
        return self._m.Conv(x, *operands, group=groups, **attributes), result

    def _layer_pool(self, x, shape):
        attributes, lengths = self._window(shape) if len(shape) > 2 else (None, None)
        op = self._pick(["MaxPool", "AveragePool"])
        return attributes and (self._m.node(op, x, **attributes), [*shape[:2], *lengths])

    def _layer_batch_norm(self, x, shape):
        if len(shape) < 3:
            return None
        scale, shift, mean, deviation = (self._values(shape[1:2]) for _ in range(4))
        return self._m.BatchNormalization(x, scale, shift, mean, 1 + deviation**2), shape

    def _layer_softmax(self, x, shape):
        axis = self._axis(shape)
        return self._m.Mul(self._m.Softmax(x, axis=axis), shape[axis] ** 0.5), shape

    def _layer_layer_norm(self, x, shape):
        axis = self._axis(shape)
        gain, bias = self._values(shape[axis:]), self._values(shape[axis:])
        # A large epsilon, or a row of nearly equal values would magnify its rounding errors.
        return self._m.LayerNormalization(x, gain, bias, axis=axis, epsilon=0.5), shape

    def _layer_reduce(self, x, shape):
        axes = sorted({self._axis(shape), self._axis(shape)})
        op = self._pick(["ReduceMean", "ReduceMax", "ReduceMin"])
        if self._pick([True, False]) or len(axes) == len(shape):
            return self._m.Add(self._m.Mul(self._m.node(op, x, axes), 0.4), x), shape
        kept = [size for axis, size in enumerate(shape) if axis not in axes]
        return self._m.node(op, self._m.Sigmoid(x), axes, keepdims=0), kept

    def _layer_transpose(self, x, shape):
        order = self._rng.permutation(len(shape)).tolist()
        return self._m.Transpose(x, perm=order), [shape[axis] for axis in order]

    def _layer_reshape(self, x, shape):
        axis = self._axis(shape)
        factor = math.gcd(shape[axis], self._pick([2, 3, 4, 16]))
        parts = [*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :]]
        merged = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
        result = parts if len(shape) < 4 and self._pick([True, False]) else merged
        return self._m.Reshape(x, [*result[:-1], -1]), result

    def _layer_slice(self, x, shape):
        axis, step = self._axis(shape), self._pick([1, 1, 2, -1, -3])
        start = int(self._rng.integers(-shape[axis], shape[axis]))
        end = 2**62 if step > 0 else -(2**62)
        result = [*shape[:axis], len(range(shape[axis])[start::step]), *shape[axis + 1 :]]
        return self._m.Slice(x, [start], [end], [axis], [step]), result

    def _layer_concat(self, x, shape):
        axis = self._axis(shape)
        extra = [*shape[:axis], self._pick(SIZES[:6]), *shape[axis + 1 :]]
        result = [*shape[:axis], 2 * shape[axis] + extra[axis], *shape[axis + 1 :]]
        if not self._fits(result):
            return None
        return self._m.Concat(self._m.Tanh(x), self._operand(extra), x, axis=axis), result

    def _layer_pad(self, x, shape):
        pads = self._rng.integers(0, 3, (2, len(shape)))
        result = list(pads.sum(0) + shape)
        return self._fits(result) and (self._m.Pad(x, pads.ravel(), 0.5), result)

    def _layer_gather(self, x, shape):
        axis = self._axis(shape)
        indices = self._rng.integers(-shape[axis], shape[axis], self._pick(SIZES))
        result = [*shape[:axis], len(indices), *shape[axis + 1 :]]
        return self._fits(result) and (self._m.Gather(x, indices, axis=axis), result)


# A larger tensor is sorted along its shortest axis: a long one would take seconds to lower.
_MAX_LONG_SORT_ELEMENTS = 8000
COMPARISONS = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Equal": np.equal,
}


class Decision(NamedTuple):
    """An output that must be exactly `function` of the outputs `operands` of the same run."""

    operands: tuple[str, ...]
    function: Callable


def top_indices(x, k, axis, largest):
    """Of equal values, ONNX puts the one with the lower index first."""
    return np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)


def top_values(x, k, axis, largest):
    return np.take_along_axis(x, top_indices(x, k, axis, largest), axis)


class BranchingGraph(RandomGraph):
    """Adds scalars, many outputs, shared subexpressions, comparisons and TopK.

    Rounding could tip a near-tie either way, so each discrete result is of one of three kinds:
    its operands are computed exactly, or they are a margin apart, or it is in `decisions`. One of
    those feeds no later layer, and is checked against its operands and not against an oracle.
    """

    def __init__(self, seed, shape=None, layers=8, max_elements=60_000, kinds=()):
        self.decisions, self._returned = {}, []
        super().__init__(seed, shape, layers, max_elements, kinds)

    def _results(self, x, shape):
        self._decide(*self._pick([(x, shape), *self._earlier[1:]]))
        results = self._rng.permutation([*super()._results(x, shape), *self._returned]).tolist()
        if self._pick([True, False]):  # It is computed first, so it joins the first layers' group.
            results.insert(0, self._m.Cos(self._input([])))
        return results

    def _maybe_return(self, *names):
        self._returned += [name for name in names if self._pick([True, False])]

    def _fed(self, values):
        name = self._input(values.shape)
        self.feeds[name] = values
        return name

    def _layer_scalar(self, x, shape):
        """One that is given, or reduced from a tensor. Later layers may have no use for it."""
        if self._pick([True, True, False]):
            scalar = self._input([])
        else:
            scalar = self._m.node(self._pick(["ReduceMean", "ReduceMax"]), x, keepdims=0)
        scalar = self._m.node(self._pick(["Sigmoid", "Cos"]), scalar)
        if self._pick([True, False]):
            self._returned.append(scalar)
            return x, shape
        self._maybe_return(scalar)
        return self._m.node(self._pick(["Add", "Mul"]), x, scalar), shape

    def _layer_output(self, x, shape):
        """Another name for a tensor, or a view of it. It may be an input, or returned already."""
        self._returned.append(self._m.node(self._pick(["Identity", "Transpose", "Neg"]), x))
        return x, shape

    def _layer_shared(self, x, shape):
        """Two branches on one subexpression, which the model may spell twice."""
        op = self._pick(["Tanh", "Abs", "Softmax"])
        first = self._m.node(op, x)
        second = self._pick([first, self._m.node(op, x)])
        left, right = self._m.Sin(first), self._layer_broadcast(second, shape)[0]
        self._maybe_return(second, left)
        return self._m.Sub(left, self._m.Mul(right, 0.5)), shape

    def _layer_comparison(self, x, shape):
        """With thresholds that are at least a hundredth from the tensor's own values."""
        (values,) = oracle(self._m.build(self._m.Identity(x)), self.feeds)
        noise = self._values(shape)
        margins = np.copysign(0.01 * np.maximum(np.abs(values), 1), noise) + noise
        mask = self._m.node(self._pick([*COMPARISONS][:4]), x, self._fed(values + margins))
        self._maybe_return(mask)
        return self._m.Where(mask, x, self._m.Cos(x)), shape

    def _layer_ties(self, x, shape):
        """Sums of small whole numbers are exact, and are often equal."""
        a, b = (np.round(self._values(shape)) for _ in range(2))
        sums = self._m.Add(self._fed(a), b)
        self._returned.append(self._top_k(sums, shape)[1])
        mask = self._m.node(self._pick([*COMPARISONS]), sums, self._pick([1.0, a]))
        self._maybe_return(mask)
        return self._m.Sub(x, self._m.Cast(mask, to=1)), shape

    def _layer_top_k(self, x, shape):
        """The values change no more than the operand does, whichever way a near-tie goes."""
        values, _, (k, axis, _) = self._top_k(x, shape)
        return values, [*shape[:axis], k, *shape[axis + 1 :]]

    def _layer_decision(self, x, shape):
        self._decide(x, shape)
        return x, shape

    def _top_k(self, x, shape):
        axis, largest = self._axis(shape), self._pick([1, 1, 0])
        if math.prod(shape) > _MAX_LONG_SORT_ELEMENTS:
            axis = min((size, axis) for axis, size in enumerate(shape) if size > 1)[1]
        k = min(self._pick(SIZES[:8]), shape[axis])
        return *self._m.TopK(x, [k], axis=axis, largest=largest, outputs=2), (k, axis, largest)

    def _decide(self, x, shape):
        """Return a tensor along with comparisons of it, or with its TopK."""
        kind, op = self._pick(["top", "threshold", "peak", "pair"]), self._pick([*COMPARISONS])
        compare = COMPARISONS[op]
        if kind == "top":
            values, indices, (k, axis, largest) = self._top_k(x, shape)
            made = {
                name: Decision((x,), partial(function, k=k, axis=axis, largest=largest))
                for name, function in ((values, top_values), (indices, top_indices))
            }
        elif kind == "threshold":  # As near to one of its values as FP16 can be.
            (values,) = oracle(self._m.build(self._m.Identity(x)), self.feeds)
            limit = np.float32(np.float16(self._pick(values.ravel())))
            made = {self._m.node(op, x, limit): Decision((x,), lambda a: compare(a, limit))}
        elif kind == "peak":
            axis = self._axis(shape)
            peaks = self._m.Equal(x, self._m.ReduceMax(x, [axis]))
            made = {peaks: Decision((x,), lambda a: a == a.max(axis, keepdims=True))}
        else:  # The two differ by less than FP16 can tell.
            other = self._m.Add(x, self._values(shape[-1:], 1e-4))
            made = {self._m.node(op, x, other): Decision((x, other), compare)}
        self.decisions |= made
        self._returned += [name for y, each in made.items() for name in (y, *each.operands)]
