"""Tasks: kernels mapped to NPCs. Grouping produces them, and phasing tiles them in order."""

from dataclasses import dataclass

from npu.compiler.lowering.fusion.kernels import Kernel
from npu.isa.schedule import Occupancy

_EMPTY = Occupancy()


@dataclass(frozen=True)
class Task:
    """A kernel whose tiles go to any NPC or, with `units`, whose rows the NPCs divide.

    The rows are then that many equal units. A tensor in L1 has every share at the same address.
    """

    kernel: Kernel
    units: int
    free_l1: range  # Of each data buffer, available for tiles.
    free_llb: range = range(0)  # Available for staging buffers.
    group: int = 0
    occupancy: Occupancy = _EMPTY
