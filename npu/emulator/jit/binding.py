"""Zero-copy binding: a program's inputs and outputs stay in the arrays that the host gives it."""

from bisect import bisect_right
from itertools import pairwise

from npu.emulator.jit.calls import Place, place_of
from npu.emulator.jit.dispatcher import BOUND
from npu.errors import ProgramError
from npu.isa.program import Program
from npu.isa.tile import Space, Tile


class Binding:
    """Finds the tiles that lie in an input or an output, each of which has a base of its own."""

    def __init__(self, program: Program) -> None:
        ends = enumerate(program.inputs + program.outputs, BOUND)
        self._spans = sorted((*tile.extent, base) for base, tile in ends if tile.size)
        self._starts = [start for start, _, _ in self._spans]
        if any(end > start for (_, end, _), (start, _, _) in pairwise(self._spans)):
            raise ProgramError("invalid program: its inputs and outputs overlap")
        inputs = range(BOUND, BOUND + len(program.inputs))
        for transfer in (each for phase in program.phases for each in phase.dma_out):
            if self.locate(transfer.target, None, program)[0] in inputs:
                raise ProgramError("invalid program: it writes an input")

    def locate(self, tile: Tile, npc: int | None, program: Program) -> Place:
        if tile.space is Space.DDR:
            low, high = tile.extent
            if before := bisect_right(self._starts, high - 1):
                start, end, base = self._spans[before - 1]
                if start <= low and high <= end:
                    return base, tile.address - start
                if low < end:
                    raise ProgramError(f"invalid program: {tile} is partly in an input or output")
        return place_of(tile, npc, program)
