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
    # A batch that fills no more than this fraction of the NPCs is sliced only if tensors spill.
    # The card would gain little, and the host would read all the weights once for each NPC.
    small_batch_fraction: float = 0.5


HOST_COSTS = HostCosts()
