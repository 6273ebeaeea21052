"""Recognises a softmax in an expression, and restates it as online softmax.

Online softmax takes a row a block at a time. It keeps the maximum and the sum so far, and rescales
what it has accumulated whenever the maximum grows.
"""

from dataclasses import dataclass, replace

import numpy as np

from npu.isa.dtypes import DType
from npu.isa.instructions import MAX_VECTOR_INPUTS, Scalar, Step, Vector
from npu.isa.tile import Tile

_ZERO = Scalar.of(np.array(0, np.float32))
# The maximum of a block that is all masked must be finite, or subtracting it would give NaN.
_LOWEST = Scalar.of(np.array(np.finfo(np.float32).min))


def _step(function: str, *operands: int, reduces: bool = False) -> Step:
    dtype = DType.BOOL if function in ("eq", "lt", "not") else DType.FP32
    return Step(function, dtype, operands, reduces)


@dataclass(frozen=True)
class Softmax:
    """Value number `logits` of an expression's first `steps` steps is what it normalises."""

    steps: int
    logits: int
    # Exporters give a row that is all masked no weights, by its NaNs or by an input that marks it.
    zeroes_nan: bool = False
    zeroed_by: int | None = None

    @classmethod
    def of(cls, vector: Vector) -> "Softmax | None":
        inputs, steps = vector.inputs, vector.steps
        first = next((n for n, step in enumerate(steps) if step.reduces), None)
        if first is None or len(inputs) == MAX_VECTOR_INPUTS:
            return None
        (x,), n = steps[first].operands, len(inputs) + len(vector.scalars) + first
        plain = (
            *(_step("max", x, reduces=True), _step("sub", x, n), _step("exp", n + 1)),
            *(_step("add", n + 2, reduces=True), _step("div", n + 2, n + 3)),
        )
        if steps[first : first + len(plain)] != plain:
            return None
        forms: dict[tuple[Step, ...], Softmax] = {(): cls(first, x)}
        is_nan = _step("eq", n + 4, n + 4), _step("not", n + 5)
        for zero in (z for z, scalar in enumerate(vector.scalars, len(inputs)) if scalar == _ZERO):
            forms[(*is_nan, _step("select", n + 6, zero, n + 4))] = cls(first, x, zeroes_nan=True)
            for mark in (number for number, tile in enumerate(inputs) if tile.shape[-1] == 1):
                forms[(_step("select", mark, zero, n + 4),)] = cls(first, x, zeroed_by=mark)
        return forms.get(steps[first + len(plain) :])

    def maximum(self, block: Vector, before: Tile | None, target: Tile) -> Vector:
        """Each row's maximum of this block and of those `before`."""
        vector, logits, other = self._with(block, before or _LOWEST, target)
        n = _count(vector)
        return _extended(vector, _step("max", logits, reduces=True), _step("max", n, other))

    def exponentials(self, block: Vector, maximum: Tile) -> Vector:
        vector, logits, other = self._with(block, maximum, block.target)
        n = _count(vector)
        vector = _extended(vector, _step("sub", logits, other), _step("exp", n))
        if self.zeroed_by is None:
            return vector
        zero = len(vector.inputs) + vector.scalars.index(_ZERO)
        return _extended(vector, _step("select", self.zeroed_by, zero, n + 1))

    def normalised(self, products: Tile, sums: Tile, target: Tile, origin: str) -> Vector:
        steps: tuple[Step, ...] = (_step("div", 0, 1),)
        if self.zeroes_nan:
            steps += _step("lt", 2, 1), _step("select", 4, 3, 2)
        elif self.zeroed_by is not None:
            steps += _step("eq", 2, 1), _step("select", 4, 2, 3)
        return replace(_by_rows((products, sums), steps, target, origin), scalars=(_ZERO,))

    def _with(self, block: Vector, other: Tile | Scalar, target: Tile) -> tuple[Vector, int, int]:
        """The steps before the softmax, with one more operand; then the two values' numbers."""
        number = len(block.inputs)  # Both the last input's, and the first scalar's.

        def moved(value: int) -> int:
            return value + (value >= number)

        steps = (x._replace(operands=tuple(map(moved, x.operands))) for x in block.steps)
        vector = replace(block, steps=tuple(steps)[: self.steps], target=target)
        if isinstance(other, Tile):
            vector = replace(vector, inputs=(*block.inputs, other))
        else:
            vector = replace(vector, scalars=(other, *block.scalars))
        return vector, moved(self.logits), number


def rescaling(before: Tile, after: Tile, target: Tile, origin: str) -> Vector:
    """The factor by which a row's terms shrink when its maximum grows."""
    return _by_rows((before, after), (_step("sub", 0, 1), _step("exp", 2)), target, origin)


def accumulated(terms: Tile, earlier: tuple[Tile, ...], target: Tile, origin: str) -> Vector:
    """The terms, summed if the target has one column, plus any `earlier` total times its factor."""
    inputs = (terms, *earlier)
    steps = [_step("add", 0, reduces=True)] if target.shape != terms.shape else []
    if earlier:
        new = len(inputs) if steps else 0
        steps += _step("mul", 1, 2), _step("add", new, len(inputs) + len(steps))
    return _by_rows(inputs, tuple(steps), target, origin)


def _by_rows(
    inputs: tuple[Tile, ...], steps: tuple[Step, ...], target: Tile, origin: str
) -> Vector:
    shape = inputs[0].shape
    return Vector(shape, inputs, (), steps, (len(shape) - 1,), target, origin)


def _count(vector: Vector) -> int:
    return len(vector.inputs) + len(vector.scalars) + len(vector.steps)


def _extended(vector: Vector, *steps: Step) -> Vector:
    return replace(vector, steps=(*vector.steps, *steps))
