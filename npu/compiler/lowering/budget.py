"""How the compiler shares out a cluster's memories.

    LLB:  | the weights' ring | tensors -> ...        ... <- transit, four areas |

Weights and tensors that live in DDR pass through LLB. Loads and stores have two areas each, so that
sysDMA works on one while the NPCs work on the other. Transit takes whatever the live tensors leave.
"""

from dataclasses import dataclass

from npu.hardware.spec import CardSpec
from npu.isa.instructions import MAX_VECTOR_INPUTS
from npu.isa.memory import ALIGNMENT

TRANSIT_AREAS = 4

# What aligning every operand of one instruction can waste.
_SLACK_BYTES = (MAX_VECTOR_INPUTS + 1) * ALIGNMENT


def split(memory: range, count: int) -> list[range]:
    """Equal, aligned areas."""
    size = len(memory) // count // ALIGNMENT * ALIGNMENT
    return [memory[number * size : (number + 1) * size] for number in range(count)]


def weight_ring(spec: CardSpec) -> range:
    return range(tensor_area(spec).start)


def tensor_area(spec: CardSpec) -> range:
    """All of LLB but the weights' quarter and the eighth that transit can always count on."""
    eighths = split(range(spec.llb_bytes), 8)
    return range(eighths[2].start, eighths[7].start)


def row_bytes(spec: CardSpec) -> int:
    """The most that the operands of one row may take, wherever they come from."""
    least_transit = split(range(tensor_area(spec).stop, spec.llb_bytes), TRANSIT_AREAS)[0]
    return min(spec.l1_data_bytes, spec.l1_weight_bytes, len(least_transit)) - _SLACK_BYTES


@dataclass(frozen=True)
class Budget:
    """What one step should take of L1's two buffers, of IM and of an area for transit.

    One row may take more. `npcs` share the kernel.
    """

    spec: CardSpec
    npcs: int
    data_bytes: int
    weight_bytes: int
    sums_bytes: int
    transit_bytes: int

    @classmethod
    def for_kernel(cls, spec: CardSpec, npcs: int, l1: range, transit: range | None) -> "Budget":
        """Half of each, and no more than lets every NPC have a step in each phase."""
        transit_bytes = len(transit or ()) // TRANSIT_AREAS // spec.npcs_per_cluster
        # One share more, for what the end of the ring wastes.
        weight_bytes = min(spec.l1_weight_bytes // 2, len(weight_ring(spec)) // 2 // (npcs + 1))
        sums_bytes = len(split(range(spec.im_bytes), 2)[0])
        return cls(spec, npcs, len(l1) // 2, weight_bytes, sums_bytes, transit_bytes)
