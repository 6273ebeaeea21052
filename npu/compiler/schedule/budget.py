"""How the compiler shares out a cluster's memories.

    LLB:  | weights, two areas | tensors -> ...        ... <- transit, four areas |

Weights and tensors that live in DDR pass through LLB. Each stream has two areas, so that sysDMA
works on one while the NPCs work on the other. Transit takes whatever the live tensors leave.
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


def weight_areas(spec: CardSpec) -> list[range]:
    return split(range(spec.llb_bytes), 8)[:2]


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
    """What one step of a kernel should take of L1's two buffers. One row may take more."""

    spec: CardSpec
    data_bytes: int
    weight_bytes: int

    @classmethod
    def for_kernel(cls, spec: CardSpec, transit: range | None) -> "Budget":
        """Half of each buffer, and no more than lets every NPC have a step in each phase."""
        npcs = spec.npcs_per_cluster
        data_bytes = spec.l1_data_bytes // 2
        if transit is not None:
            data_bytes = min(data_bytes, len(transit) // TRANSIT_AREAS // npcs)
        weight_bytes = min(spec.l1_weight_bytes // 2, len(weight_areas(spec)[0]) // npcs)
        return cls(spec, data_bytes, weight_bytes)
