"""Block floating point, which keeps a transform's FP16 tensors in range: an exponent per column."""

import math
from dataclasses import replace

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import fixed
from npu.isa.dtypes import DType

_EXPONENT_BITS = 0x7F800000
# What is stored stays under 2 to this power. FP16 ends just short of the next.
_TOP_EXPONENT = 15
# Its gain is still an FP32 number, and that gain's reciprocal a normal one.
_LEAST_PEAK = 2.0**-110


class Scaling:
    """For tensors whose first axis is the slabs, and whose last is whole rows of `width` columns.

    Each step's result is multiplied by a power of two before it is stored as FP16. That comes from
    the largest element of the step's operand, so nothing can overflow and little is lost to
    underflow. `_unit` is the accumulated scale: the value that a stored 1 stands for.
    """

    def __init__(self, b: Builder, slabs: int, width: int) -> None:
        self._b, self._slabs, self._width = b, slabs, width
        self._unit: Node | None = None

    def stored(self, result: Node, operand: Node, growth: int) -> Node:
        """`result` is at most `growth` times `operand`."""
        b, rows = self._b, math.prod(fixed(operand.shape)[1:]) // self._width
        columns = b.reshape(operand, (self._slabs, rows, self._width))
        peak = b.apply("max", b.reduce("max", b.apply("abs", columns), [1]), _LEAST_PEAK)
        power = b.bitcast(b.apply("and", b.bitcast(peak, DType.INT32), _EXPONENT_BITS), DType.FP32)
        step = b.mul(power, 2.0 ** ((growth - 1).bit_length() + 1 - _TOP_EXPONENT))
        self._unit = step if self._unit is None else b.mul(self._unit, step)
        return replace(b.mul(result, self._spread(b.div(1, step), result)), half=True)

    def restored(self, x: Node) -> Node:
        """The values that `x` stands for, in FP32."""
        return x if self._unit is None else self._b.mul(x, self._spread(self._unit, x))

    def _spread(self, factors: Node, x: Node) -> Node:
        """The factor of each column, shaped to broadcast to `x`."""
        last = fixed(x.shape)[-1]
        wide = self._b.broadcast(factors, (self._slabs, last // self._width, self._width))
        return self._b.reshape(wide, (self._slabs, *[1] * (x.rank - 2), last))
