"""A kernel: one fusion's work on whole tensors, before it is cut into tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from npu.compiler.primitives import Contract, Gather, Scatter
from npu.isa.instructions import Vector
from npu.isa.tile import Space, Tile


@dataclass(frozen=True)
class Kernel:
    """A VME instruction of any size, whose operands may be in any memory.

    With a `head`, the result of that contraction or gather on `head_operands` comes before the
    expression's other inputs. The expression's origin is that of the tensor that it stores.
    A scatter's operand is its indices, and the expression's one input is its updates.
    """

    expression: Vector
    head: Contract | Gather | Scatter | None = None
    head_operands: tuple[Tile, ...] = ()
    head_origin: str = ""

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return (*self.head_operands, *self.expression.inputs, self.expression.target)

    @property
    def needs_transit(self) -> bool:
        """Whether anything but weights has to pass through LLB to or from DDR."""
        return isinstance(self.head, Gather) or any(t.space is Space.DDR for t in self.tiles)

    def with_tiles(self, change: Callable[[Tile], Tile]) -> "Kernel":
        inputs, target = tuple(map(change, self.expression.inputs)), change(self.expression.target)
        expression = replace(self.expression, inputs=inputs, target=target)
        operands = tuple(map(change, self.head_operands))
        return replace(self, expression=expression, head_operands=operands)
