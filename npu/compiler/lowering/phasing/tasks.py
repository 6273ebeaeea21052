"""Tasks: kernels mapped to NPCs. Grouping produces them, and phasing tiles them in order."""

from dataclasses import dataclass

from npu.compiler.lowering.fusion.kernels import Kernel
from npu.isa.schedule import Occupancy

_EMPTY = Occupancy()


@dataclass(frozen=True)
class Task:
    """One kernel tiled across all NPCs or, if `per_npc`, one kernel for each of the first NPCs."""

    kernels: tuple[Kernel, ...]
    per_npc: bool = False
    free_llb: range = range(0)  # Available for staging buffers.
    free_l1: range | None = None  # Of each data buffer, available for tiles. None is all of it.
    group: int = 0
    occupancy: Occupancy = _EMPTY
