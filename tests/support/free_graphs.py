"""Seeded random ONNX graphs that make sense at any lengths of their free axes."""

import numpy as np

from tests.support.onnx_models import ModelBuilder

# Zero, one, and both sides of a vector, a transpose's block, a panel and a job.
LENGTHS = (0, 1, 1, 2, 3, 6, 7, 8, 15, 16, 17, 31, 33, 64, 70, 131)
_WIDTHS = (1, 3, 16, 32, 40, 64)
_TO_THE_END = 2**62


class FreeGraph:
    """A chain of layers on a tensor of (batch, a, b, channels), of which only the last is fixed."""

    def __init__(self, seed, layers=6):
        self._rng = np.random.default_rng(seed)
        self._m = ModelBuilder(opset=19)
        self._inputs = {}
        self._width = self._pick(_WIDTHS)
        x = self._input(["batch", "a", "b", self._width])
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("_layer_")]
        results = [x := self._pick(kinds)(x) for _ in range(layers)]
        self.model = self._m.build(*dict.fromkeys([x, self._pick(results)]))

    def feeds(self, rng):
        """At random lengths, of which at most one is long."""
        names = sorted({n for shape in self._inputs.values() for n in shape if isinstance(n, str)})
        lengths = {name: int(rng.choice(LENGTHS[:9])) for name in names}
        lengths[rng.choice(["a", "b"])] = int(rng.choice(LENGTHS))
        lengths["batch"] = int(rng.choice([0, 1, 1, 1, 2, 2, 3]))
        return {
            name: rng.standard_normal([lengths.get(n, n) for n in shape]).astype(np.float32)
            for name, shape in self._inputs.items()
        }

    def _pick(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _weights(self, *shape, fan_in=1):
        return (self._rng.standard_normal(shape) * fan_in**-0.5).astype(np.float32)

    def _input(self, shape):
        self._inputs[name := f"x{len(self._inputs)}"] = shape
        return self._m.input(name, shape)

    def _length(self, x, axis):
        return self._m.Shape(x, start=axis, end=axis + 1)

    def _free_axis(self):
        return self._pick([1, 2])

    def _dense(self, x, width):
        weights = self._weights(self._width, width, fan_in=self._width)
        return self._m.Add(self._m.MatMul(x, weights), self._weights(width))

    def _as_image(self, x, layer):
        return self._m.Transpose(layer(self._m.Transpose(x, perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])

    def _layer_dense(self, x):
        y, self._width = self._dense(x, width := self._pick(_WIDTHS)), width
        return self._m.node(self._pick(["Relu", "Tanh"]), y)

    def _layer_residual(self, x):
        return self._m.Add(x, self._m.Tanh(self._dense(x, self._width)))

    def _layer_flat_dense(self, x):
        rows = self._m.Tanh(self._dense(self._m.Flatten(x, axis=3), self._width))
        return self._m.Reshape(rows, self._m.Shape(x), allowzero=1)

    def _layer_bytes(self, x):
        """The bytes come from the shape alone, so no rounding of a float can change them."""
        m, count = self._m, self._m.Squeeze(self._length(x, 2))
        ramp = m.Unsqueeze(m.Cast(m.Mod(m.Range(0, count, 1), 7), to=2), [1])
        left = m.Expand(ramp, m.Concat([1], self._length(x, 1), axis=0))
        right = m.Expand(
            np.full((1, self._width), -3, np.int8), m.Concat(self._length(x, 1), [1], axis=0)
        )
        return m.Add(x, m.Mul(m.Cast(m.MatMulInteger(left, right), to=1), 1e-3))

    def _layer_attention(self, x):
        m = self._m
        scores = m.Mul(m.MatMul(x, m.Transpose(x, perm=[0, 1, 3, 2])), 1 / self._width)
        if self._pick([False, True]):
            scores = m.Trilu(scores, upper=0)
        return m.MatMul(m.Softmax(scores), self._dense(x, self._width))

    def _layer_convolution(self, x):
        groups = self._pick([1, 1, self._width])
        width, step = self._pick(_WIDTHS) if groups == 1 else groups, self._pick([1, 1, 2])
        depth = self._width // groups
        weights, self._width = self._weights(width, depth, 3, 3, fan_in=9 * depth), width
        attributes = {"pads": [1] * 4, "strides": [step, step], "group": groups}
        return self._as_image(x, lambda y: self._m.Conv(y, weights, **attributes))

    def _layer_pool(self, x):
        op, window = self._pick(["MaxPool", "AveragePool"]), {"kernel_shape": [2, 3]}
        return self._as_image(x, lambda y: self._m.node(op, y, pads=[1, 1, 0, 1], **window))

    def _layer_normalise(self, x):
        axes = self._pick([[1], [2], [3], [1, 2], [2, 3]])
        centred = self._m.Sub(x, self._m.Mul(self._m.ReduceSum(x, axes), 0.01))
        return self._m.Tanh(self._m.Sub(centred, self._m.ReduceMax(x, axes)))

    def _layer_softmax(self, x):
        return self._m.Add(x, self._m.Softmax(x, axis=self._free_axis()))

    def _layer_transpose(self, x):
        return self._m.Transpose(x, perm=[0, 2, 1, 3])

    def _layer_cache(self, x):
        """An input of a length of its own goes in front."""
        axis = self._free_axis()
        shape = [1, 1, 1, self._width]
        shape[axis] = f"past{len(self._inputs)}"
        like = self._m.Shape(self._m.ReduceSum(x, [axis]))
        return self._m.Concat(self._m.Expand(self._input(shape), like), x, axis=axis)

    def _layer_slice(self, x):
        start, end, step = self._pick(
            [
                (1, _TO_THE_END, 1),
                (0, -1, 1),
                (0, _TO_THE_END, 2),
                (-1, -_TO_THE_END, -1),
                (0, 5, 1),
            ]
        )
        return self._m.Slice(x, [start], [end], [self._free_axis()], [step])

    def _layer_pad(self, x):
        return self._m.Pad(x, [0, 1, 0, 0, 0, 2, 1, 0], 0.5)

    def _layer_cumulative_sum(self, x):
        return self._m.Tanh(self._m.Mul(self._m.CumSum(x, self._free_axis()), 0.1))

    def _layer_positions(self, x):
        m, positions = self._m, self._m.Range(0, self._m.Squeeze(self._length(x, 2)), 1)
        return m.Add(x, m.Gather(self._weights(11, self._width), m.Mod(positions, 11)))

    def _layer_scatter(self, x):
        """Every second row along the first free axis is added to the one at half its position."""
        m, turned = self._m, self._m.Transpose(x, perm=[1, 0, 2, 3])
        rows = m.Range(0, m.Squeeze(self._length(x, 1)), 2)
        places, updates = m.Unsqueeze(m.Div(rows, 4), [1]), m.Gather(turned, rows)
        return m.Transpose(m.ScatterND(turned, places, updates, reduction="add"), perm=[1, 0, 2, 3])

    def _layer_sort(self, x):
        """Only the values go on, so a tie that rounding decides cannot matter."""
        axis = self._free_axis()
        return self._m.TopK(x, self._length(x, axis), axis=axis, outputs=2)[0]

    def _layer_mask(self, x):
        """Its axis is as long as the tensor's, or one."""
        return self._m.Add(x, self._m.Slice(x, [0], [self._pick([1, 7])], [self._free_axis()]))
