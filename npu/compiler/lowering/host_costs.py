"""What a schedule costs the host that emulates it.

A session wants the program that is fastest to emulate among those that are nearly the fastest on
the card. All of that preference is this one value. With None in its place, as in `stc estimate`,
the schedule is chosen for the card alone.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostCosts:
    # GEMM tilings within this factor of the card's best are compared by their cost to the host.
    tiling_tolerance: float = 1.04
    # The calls for one iteration of a GEMM, in units of the time that moving an element takes.
    iteration_cost: float = 4000
    # What Winograd's method saves of each multiply-add, in the same units.
    winograd_saving: float = 0.1
    # Slicing a group adds instructions and passes over the weights, so it must gain this factor.
    slicing_penalty: float = 1.05
    # NPCs divide a kernel's rows only if each gets this many: the host reads all the weights for
    # each NPC, and fewer rows would leave its multipliers waiting for memory.
    min_share_rows: int = 64


HOST_COSTS = HostCosts()
