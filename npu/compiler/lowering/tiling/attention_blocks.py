"""The instructions for one block of fused attention, and their layout in L1 and IM."""

import math
from dataclasses import replace
from itertools import count

from npu.compiler.lowering.budget import Budget
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.fusion.softmax import Softmax, accumulated, rescaling
from npu.compiler.lowering.tiling.iterations import DoubleBuffers, Iteration, L1Need, fits
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL, Copy, Matmul, Vector, padded_columns
from npu.isa.memory import aligned
from npu.isa.tile import Box, Shape, Space, Tile

# A block is three iterations: the scores, the softmax and the second product.
STAGES = 3

_QUERIES, _KEYS, _VALUES, _MAXIMUM, _FACTOR, _SUM, _PRODUCTS, _EXPRESSIONS = range(8)


class BlockWriter:
    """For one NPC, and blocks of at most `outer` queries and `keys` keys."""

    def __init__(self, kernel: Kernel, outer: Shape, keys: int, budget: Budget, l1: range) -> None:
        self._kernel, self._keys = kernel, keys
        first, softmax = kernel.prologue[0], kernel.prologue[-1].expression
        self._softmax = Softmax.of(softmax) if keys < softmax.shape[-1] else None
        self.is_online = self._softmax is not None
        (queries, matrix), values = first.head_operands, kernel.head_operands[1]
        rows, batch = math.prod(outer), math.prod(outer[:-1])
        depth, columns = queries.shape[-1], values.shape[-1]
        running = Tile.dense(Space.L1, 0, DType.FP32, ())
        slots = [
            (L1Need.of(queries, rows * depth), 1),
            (L1Need.of(matrix, batch * depth * padded_columns(keys)), 1),
            (L1Need.of(values, batch * keys * padded_columns(columns)), 1),
            *[(L1Need.of(running, rows * self.is_online), 2)] * 3,
            (L1Need.of(running, rows * columns * self.is_online), 2),
        ]
        self._first_operands = []
        for stage in (*kernel.prologue, kernel):
            self._first_operands.append(len(slots))
            box, expression = (*outer, columns if stage is kernel else keys), stage.expression
            for tile in expression.inputs:
                elements = 0 if tile.space is Space.L1 else math.prod(map(min, tile.shape, box))
                slots.append((L1Need.of(tile, elements), 1 if stage.head else 2))
            result = L1Need.of(expression.target, math.prod(box))
            slots.append((result, 2 if expression is softmax else 1))

        needs, counts = zip(*slots, strict=True)
        self._buffers = DoubleBuffers(budget, l1, needs, counts)
        self._scores_bytes = aligned(rows * padded_columns(keys) * DType.FP32.size_bytes)
        sums_bytes = self._scores_bytes + rows * padded_columns(columns) * DType.FP32.size_bytes
        data_bytes = sum(x.size_bytes * n for x, n in slots if x.home is not Space.WEIGHTS)
        self.fits = (
            sums_bytes <= budget.spec.im_bytes
            and data_bytes <= len(l1)
            and fits(replace(budget, data_bytes=len(l1)), needs)
        )

    def iterations(self, box: Box, visible: int) -> list[Iteration]:
        """For these queries and their first `visible` keys."""
        kernel = self._kernel.part((*box, range(self._kernel.expression.shape[-1])))
        made: list[Iteration] = []
        earlier: tuple[Tile, ...] = ()  # The maximum, the sum and the products so far.
        for start in range(0, visible, self._keys):
            keys = range(start, min(start + self._keys, visible))
            # Whole heads are loaded, so that the next block finds them there.
            loaded = keys if self.is_online else range(self._keys)
            scores, softmax, second = (Iteration(self._buffers) for _ in range(STAGES))
            made += scores, softmax, second
            weights = self._prologue(kernel, keys, loaded, scores, softmax)
            values = self._panels(second, _VALUES, kernel.head_operands[1].along(-2, loaded))
            values = values.along(-2, range(len(keys)))
            shape = kernel.expression.shape
            result = self._product(second, kernel, weights, values, self._scores_bytes, shape)
            if self._softmax:
                earlier = self._accumulate(self._softmax, softmax, second, result, earlier)
                if keys.stop < visible:
                    continue
                result = second.room(_PRODUCTS, DType.FP32, shape)
                _, sums, products = earlier
                origin = kernel.head_origin
                second.expression.append(self._softmax.normalised(products, sums, result, origin))
            second.finish(kernel.expression, [*map(range, shape)], self._first_operands[-1], result)
        return made

    def _prologue(
        self, kernel: Kernel, keys: range, loaded: range, scores: Iteration, softmax: Iteration
    ) -> Tile:
        first = kernel.prologue[0]
        queries, matrix = first.head_operands
        left = scores.load(_QUERIES, queries, scores.operands, first.head_origin)
        right = self._panels(scores, _KEYS, matrix.along(-1, loaded))
        right = right.along(1, range(math.ceil(len(keys) / PANEL)))
        shape = (*queries.shape[:-1], len(keys))
        passed = self._product(scores, first, left, right, 0, shape)
        for stage, operand in zip(kernel.prologue, self._first_operands, strict=False):
            iteration, whole = scores if stage is first else softmax, stage.expression
            inputs = [passed] if stage is first else []
            for number, tile in zip(count(operand), whole.inputs):
                part = tile.along(-1, keys) if tile.shape[-1] > 1 else tile
                is_passed = tile.space is Space.L1
                part = passed if is_passed else part
                inputs.append(iteration.load(number, part, iteration.inputs, whole.origin))
            passed = iteration.room(operand + len(whole.inputs), whole.target.dtype, shape)
            vector = replace(whole, shape=shape, inputs=tuple(inputs), target=passed)
            iteration.expression.append(vector)
        return passed

    def _panels(self, iteration: Iteration, operand: int, source: Tile) -> Tile:
        """Load a right operand, and give it as the MME takes it."""
        *batch, depth, columns = source.shape
        width, origin = padded_columns(columns), self._kernel.head_origin
        if operand == _KEYS:
            origin = self._kernel.prologue[0].head_origin
        address, is_there = self._buffers.slot(operand, source)
        local = Tile.dense(Space.L1, address, source.dtype, (*batch, depth, width))
        if not is_there:
            iteration.operands.append(Copy(source, local.along(-1, range(columns)), origin))
        shape = (math.prod(batch), width // PANEL, depth, PANEL)
        return local.viewed(shape, (depth * width, PANEL, width, 1))

    def _product(
        self, iteration: Iteration, stage: Kernel, left: Tile, right: Tile, im: int, shape: Shape
    ) -> Tile:
        *outer, columns = shape
        sums = Tile.dense(
            Space.IM, im, DType.FP32, (right.shape[0], outer[-1], padded_columns(columns))
        )
        iteration.product.append(Matmul(left, right, sums, False, stage.head_origin))
        padded = Tile.dense(Space.IM, im, DType.FP32, (*outer, padded_columns(columns)))
        return padded.along(-1, range(columns))

    def _accumulate(
        self,
        online: Softmax,
        softmax: Iteration,
        second: Iteration,
        result: Tile,
        earlier: tuple[Tile, ...],
    ) -> tuple[Tile, ...]:
        """Turn the block's softmax into a step of online softmax."""
        block = softmax.expression.pop()
        assert isinstance(block, Vector)
        origin, per_row = block.origin, (*block.shape[:-1], 1)
        maximum, factor, sums = (
            softmax.room(operand, DType.FP32, per_row) for operand in (_MAXIMUM, _FACTOR, _SUM)
        )
        products = second.room(_PRODUCTS, DType.FP32, result.shape)
        softmax.expression.append(online.maximum(block, earlier[0] if earlier else None, maximum))
        if earlier:
            softmax.expression.append(rescaling(earlier[0], maximum, factor, origin))
        softmax.expression += (
            online.exponentials(block, maximum),
            accumulated(block.target, earlier and (earlier[1], factor), sums, origin),
        )
        scaled = earlier and (earlier[2], factor)
        second.expression.append(accumulated(result, scaled, products, self._kernel.head_origin))
        return maximum, sums, products
