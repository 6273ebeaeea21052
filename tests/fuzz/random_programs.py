"""Seeded programs of one instruction of any kind, with awkward shapes and strides.

Its operands come from DDR or the weights and its result goes to DDR, so that the JIT may skip those
copies. Values are small whole numbers, so both executors must give the same ones.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from npu.hardware.spec import STCP920
from npu.isa.dtypes import DType
from npu.isa.encodings import BLOCK_DEPTHS, ROW_STEPS, CodeType, Encoding, levels_of
from npu.isa.instructions import (
    BYTE_TYPES,
    PANEL,
    QUAD,
    Copy,
    Gather,
    Matmul,
    Scatter,
    Step,
    Vector,
)
from npu.isa.memory import Memory, allocate
from npu.isa.program import Phase, Program
from npu.isa.tile import Space, Tile

_SIZES = (1, 1, 2, 2, 3, 7, 8, 9, 15, 16, 17, 33)
_TYPES = (DType.FP16, DType.FP16, DType.FP32, DType.FP32, DType.INT64, DType.INT16, DType.UINT8)
_FLOATS = (DType.FP16, DType.FP32)
KINDS = ("copy", "gather", "scatter", "product", "narrow", "convolution", "expression", "window")


class RandomProgram:
    def __init__(self, kind, rng):
        self._rng, self._ends, self._values = rng, Counter(), []
        self._dma_in, self._loads, self._stores, self._dma_out = [], [], [], []
        work = getattr(self, f"_{kind}")()
        own = (*self._loads, *work, *self._stores)
        npcs = (*[()] * rng.randrange(STCP920.npcs_per_cluster), own)
        phases = (Phase(tuple(self._dma_in)), Phase(npcs=npcs), Phase((), tuple(self._dma_out)))
        ddr_bytes, weights_bytes = self._ends[Space.DDR], self._ends[Space.WEIGHTS]
        inputs = tuple(tile for tile, _ in self._values if tile.space is Space.DDR)
        self.program = Program(STCP920, phases, inputs, (), (), ddr_bytes, weights_bytes)

    def memory(self):
        weights = allocate(self.program.weights_bytes)
        memory = Memory.for_cluster(STCP920, weights, self.program.ddr_bytes)
        for tile, values in self._values:
            tile.array(memory.of(tile.space, None))[...] = values
        return memory

    def _shape(self, rank=None):
        while True:
            shape = self._rng.choices(_SIZES, k=rank or self._rng.randint(1, 3))
            if math.prod(shape) < 5000:
                return tuple(shape)

    def _place(self, space, dtype, size):
        start = -(-self._ends[space] // dtype.size_bytes) * dtype.size_bytes
        self._ends[space] = start + size * dtype.size_bytes
        return Tile.dense(space, start, dtype, (size,))

    def _layout(self, dtype, shape, free_axes):
        """A tile from address zero, whose first axes may be turned, reversed or spread out."""
        rng, axes = self._rng, list(range(len(shape)))
        free_axes = min(free_axes, len(shape)) * (rng.random() < 0.6)
        strides, covered = [0] * len(shape), 1
        for axis in reversed(rng.sample(axes[:free_axes], free_axes) + axes[free_axes:]):
            spread = rng.choice([0] * 5 + [1, covered]) * (axis < free_axes)
            sign = -1 if axis < free_axes and rng.random() < 0.15 else 1
            strides[axis] = sign * (covered + spread)
            covered += (covered + spread) * (shape[axis] - 1)
        tile = Tile(Space.L1, 0, dtype, shape, tuple(strides))
        return tile._replace(address=-tile.extent[0]), covered

    def _input(self, dtype, shape, free_axes=9, values=range(3), space=Space.L1, data=None):
        tile, size = self._layout(dtype, shape, free_axes)
        home = self._rng.choice([Space.DDR, Space.WEIGHTS])
        far, staged, near = (self._place(x, dtype, size) for x in (home, Space.LLB, Space.L1))
        contents = np.array(self._rng.choices(values, k=size)).astype(dtype.numpy)
        if data is not None:
            tile.array(contents.view(np.uint8))[...] = data
        self._values.append((far, contents))
        self._dma_in.append(Copy(far, staged))
        self._loads.append(Copy(staged, near))
        return tile.at(space, (near if space is Space.L1 else staged).address + tile.address)

    def _laid_out(self, space, dtype, shape, free_axes=9):
        tile, size = self._layout(dtype, shape, free_axes)
        return tile.at(space, self._place(space, dtype, size).address + tile.address)

    def _output(self, dtype, shape):
        near, staged, far = (
            self._laid_out(x, dtype, shape) for x in (Space.L1, Space.LLB, Space.DDR)
        )
        self._stores.append(Copy(near, staged))
        self._dma_out.append(Copy(staged, far))
        return near

    def _copy(self):
        dtype, shape = self._rng.choice(_TYPES), self._shape()
        return [Copy(self._input(dtype, shape), self._output(dtype, shape))]

    def _indexed(self, space):
        """A type, the shapes of a table and of some of its rows, and their indices."""
        table, (count,) = self._shape(), self._shape(1)
        index_type = self._rng.choice([DType.INT32, DType.INT64])
        values = range(-table[0], table[0] + (self._rng.random() < 0.2))
        indices = self._input(index_type, (count,), values=values, space=space)
        return self._rng.choice(_TYPES), table, (count, *table[1:]), indices

    def _gather(self):
        dtype, table, rows, indices = self._indexed(Space.L1)
        return [Gather(self._input(dtype, table), indices, self._output(dtype, rows))]

    def _scatter(self):
        dtype, table, rows, indices = self._indexed(Space.LLB)
        reduction = None if dtype is DType.FP16 else self._rng.choice([None, "add", "max"])
        updates = self._input(dtype, rows, space=Space.LLB)
        target, size = self._layout(dtype, table, len(table))
        whole = self._place(Space.DDR, dtype, size)
        self._values.append((whole, self._rng.choices(range(3), k=size)))
        target = target.at(Space.DDR, whole.address + target.address)
        self._dma_out.append(Scatter(updates, indices, target, reduction))
        return []

    def _product(self):
        types = self._rng.choices(self._rng.choice([_FLOATS, BYTE_TYPES]), k=2)
        batch, (rows, depth) = self._rng.randint(1, 2), self._shape(2)
        return self._multiplied(self._input(types[0], (batch, rows, depth)), types[1], batch, depth)

    def _narrow(self):
        rng, (rows, *depths) = self._rng, self._shape(3)
        kind = rng.choice([*CodeType, CodeType.UINT4, CodeType.UINT4])
        scales, zeros = rng.choice([None, *_FLOATS]), rng.choice([None, None, DType.INT8, *_FLOATS])
        zero, quantises = 0 if zeros else rng.choice([0, 2]), rng.random() < 0.5
        form = scales, zeros, zero, quantises and kind.is_small_integer
        encoding = Encoding(kind, rng.choice(BLOCK_DEPTHS), *form)
        # These values are the same after they are quantised.
        left = self._input(rng.choice(_FLOATS), (rows, *depths), values=(0, ROW_STEPS, -ROW_STEPS))
        lead, panels = rng.randrange(encoding.depth), rng.randint(1, 2)
        outer = (1, panels, -(-(lead + math.prod(depths)) // encoding.depth))
        numbers = np.random.default_rng(rng.getrandbits(32))
        usable = np.flatnonzero(np.isin(levels_of(kind), range(-8, 16))).astype(kind.carrier.numpy)
        codes = numbers.choice(usable, (*outer, encoding.depth, PANEL))
        words = encoding.packed(codes, *numbers.integers(0, 3, (2, *outer, PANEL)))
        right = self._input(DType.UINT8, words.shape, 3, data=words)
        sums = self._laid_out(Space.IM, DType.FP32, (1, rows, panels * PANEL), 2)
        return self._summed(Matmul(left, right, sums, False, "", lead, encoding=encoding))

    def _convolution(self):
        height, channels = self._rng.choice([1, 3]), self._rng.choice([3, 16, 16, 32])
        left = self._windows(DType.FP16, height, 3, channels, 1)
        return self._multiplied(left, DType.FP16, 1, height * 3 * channels, approximate=True)

    def _multiplied(self, left, right_type, batch, depth, approximate=False):
        rng, of_bytes = self._rng, right_type in BYTE_TYPES
        together, dtype = (QUAD, DType.INT32) if of_bytes else (1, DType.FP32)
        lead, panels = rng.randrange(together), rng.randint(1, 2)
        words = -(-(lead + depth) // together)
        right = self._input(right_type, (batch, panels, words, PANEL * together), 3)
        shape = (batch, left.size // (batch * depth), panels * PANEL)
        sums = self._laid_out(Space.IM, dtype, shape, 2)
        return self._summed(Matmul(left, right, sums, False, "", lead, approximate))

    def _summed(self, matmul):
        """Once or twice, and then moved out of IM."""
        again, sums = [replace(matmul, accumulate=True)] * self._rng.randint(0, 1), matmul.target
        output = self._output(sums.dtype, sums.shape)
        return [matmul, *again, Vector(sums.shape, (sums,), (), (), (), output)]

    def _windows(self, dtype, height, width, channels, step):
        lines, pixels = self._rng.randint(1, 6), self._rng.choice(_SIZES)
        shape = (lines + height - 1, (pixels - 1) * step + width, channels)
        image = self._input(dtype, shape, 2)
        line, pixel, _ = image.strides
        strides = (line, pixel * step, line, pixel, 1)
        return image.viewed((lines, pixels, height, width, channels), strides)

    def _window(self):
        rng, dtype = self._rng, self._rng.choice(_FLOATS)
        window = (rng.randint(2, 3), rng.randint(2, 3), rng.choice([16, 17, 33]))
        view = self._windows(dtype, *window, rng.randint(1, 2))
        inputs = (view, self._input(dtype, (1, 1, *window), 4))
        steps = (Step("mul", DType.FP32, (0, 1)), Step("add", DType.FP32, (2,), reduces=True))
        target = self._output(dtype, (*view.shape[:2], 1, 1, window[-1]))
        return [Vector(view.shape, inputs, (), steps, (2, 3), target)]

    def _expression(self):
        rng, shape, stored = self._rng, self._shape(), self._rng.choice(_TYPES)
        other = tuple(rng.choice([1, size, size]) for size in shape)
        inputs, dtype = (
            (self._input(stored, shape), self._input(stored, other)),
            stored.in_registers,
        )
        axes = rng.choice([[len(shape) - 1], [x for x in range(len(shape)) if rng.random() < 0.5]])
        steps = (
            Step("mul", dtype, (0, 1)),
            Step(rng.choice(["add", "max"]), dtype, (2,), reduces=True),
            Step("sub", dtype, (2, 3)),
        )[: rng.randint(1, 3)]
        per_row = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        target = self._output(stored, per_row if steps[-1].reduces else shape)
        return [Vector(shape, inputs, (), steps, tuple(axes), target)]
