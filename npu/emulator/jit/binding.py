"""Zero-copy binding: a program's inputs and outputs stay in the arrays that the host gives it."""

from bisect import bisect_right
from itertools import pairwise

from npu.emulator.jit.calls.call import Location, location_of
from npu.emulator.jit.dispatcher import BOUND
from npu.isa.dtypes import DType
from npu.isa.program import Program
from npu.isa.tile import Space, Tile


class Binding:
    """Gives each input and output a base of its own, if that `is_possible`.

    It is not if their DDR holds other tensors too, as it may in a program with custom kernels.
    """

    def __init__(self, program: Program) -> None:
        ends = enumerate(program.inputs + program.outputs, BOUND)
        self._spans = sorted((*tile.extent, base) for base, tile in ends if tile.size)
        self._starts = [start for start, _, _ in self._spans]
        inputs = range(BOUND, BOUND + len(program.inputs))
        phases = program.phases
        read = {tile for phase in phases for each in phase.dma_in for tile in each.reads}
        written = {each.target for phase in phases for each in phase.dma_out}
        literals = (
            Tile(Space.DDR, address, DType.UINT8, (len(data),), (1,))
            for address, data in program.literals
        )
        self.is_possible = (
            all(end <= start for (_, end, _), (start, _, _) in pairwise(self._spans))
            and not any(self._span_at(tile) for tile in literals if tile.size)
            and all(map(self._is_in_one_buffer, read | written))
            and not any((span := self._span_at(tile)) and span[2] in inputs for tile in written)
        )

    def locate(self, tile: Tile, npc: int | None, program: Program) -> Location:
        if self.is_possible and (span := self._span_at(tile)):
            return span[2], tile.address - span[0]
        return location_of(tile, npc, program)

    def _span_at(self, tile: Tile) -> tuple[int, int, int] | None:
        """The last input or output that the tile's extent overlaps."""
        if tile.space is not Space.DDR:
            return None
        low, high = tile.extent
        before = bisect_right(self._starts, high - 1)
        return self._spans[before - 1] if before and low < self._spans[before - 1][1] else None

    def _is_in_one_buffer(self, tile: Tile) -> bool:
        span = self._span_at(tile)
        return span is None or (span[0] <= tile.extent[0] and tile.extent[1] <= span[1])
