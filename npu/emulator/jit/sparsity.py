"""Guesses which operands have many zeros. A wrong guess costs only time."""

from npu.isa.instructions import Vector
from npu.isa.looped.program import Product, TileLoop, buffer_of
from npu.isa.tile import Space, Tile


class RectifiedBuffers:
    """The buffers that hold the result of a ReLU, or a copy or a max pool of one."""

    def __init__(self) -> None:
        self._buffers: set[int] = set()

    def follow(self, loop: TileLoop) -> bool:
        """Take the program's next loop. Gives whether it is a product that reads such a buffer."""
        expression = loop.expression
        only_selects = loop.head is None and all(x.function == "max" for x in expression.steps)
        passes_on = only_selects and any(map(self._holds, expression.inputs))
        if passes_on or rectifies(expression, heads=loop.head is not None):
            self._buffers.add(buffer_of(expression.target))
        return isinstance(loop.head, Product) and self._holds(loop.head.left)

    def _holds(self, tile: Tile) -> bool:
        return tile.space is Space.DDR and buffer_of(tile) in self._buffers


def rectifies(expression: Vector, heads: int = 0) -> bool:
    """Whether it ends in a maximum with zero, or in that and a minimum, as ReLU6 does."""
    first_scalar = heads + len(expression.inputs)
    zeros = {n for n, scalar in enumerate(expression.scalars, first_scalar) if scalar.bits == 0}
    last = next((step for step in reversed(expression.steps) if step.function != "min"), None)
    return last is not None and last.function == "max" and not zeros.isdisjoint(last.operands)
