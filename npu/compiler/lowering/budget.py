"""How the compiler divides an NPC cluster's memories.

    LLB:  | ring buffer for weights | tensors -> ...        ... <- four staging buffers |

Weights and tensors that live in DDR pass through LLB. Loads and stores have two staging buffers
each (double buffering), so that sysDMA works on one while the NPCs work on the other. The staging
buffers take whatever the live tensors leave, and tensors may take all of it from a task that
stages nothing.
"""

from dataclasses import dataclass

from npu.hardware.spec import CardSpec
from npu.isa.instructions import MAX_VECTOR_INPUTS
from npu.isa.memory import ALIGNMENT

STAGING_BUFFERS = 4

# What aligning every operand of one instruction can waste.
_SLACK_BYTES = (MAX_VECTOR_INPUTS + 1) * ALIGNMENT


def divide(memory: range, count: int) -> list[range]:
    """Divide memory into equal, aligned areas."""
    size = len(memory) // count // ALIGNMENT * ALIGNMENT
    return [memory[number * size : (number + 1) * size] for number in range(count)]


def weight_ring(spec: CardSpec) -> range:
    return range(tensor_area(spec).start)


def tensor_area(spec: CardSpec) -> range:
    """All of LLB but the weights' quarter, and an eighth that is reserved for staging."""
    eighths = divide(range(spec.llb_bytes), 8)
    return range(eighths[2].start, eighths[7].start)


def l1_tensor_bytes(spec: CardSpec) -> int:
    """What tensors may take of an NPC's data buffer. The rest is for double-buffered tiles."""
    return spec.l1_data_bytes * 13 // 16 // ALIGNMENT * ALIGNMENT


def row_bytes(spec: CardSpec) -> int:
    """The most that the operands of one row may take, wherever they come from."""
    least_staging = divide(range(tensor_area(spec).stop, spec.llb_bytes), STAGING_BUFFERS)[0]
    return min(spec.l1_data_bytes, spec.l1_weight_bytes, len(least_staging)) - _SLACK_BYTES


@dataclass(frozen=True)
class Budget:
    """How much one iteration may take of L1's two buffers, of IM and of a staging buffer.

    A single row may take more. The kernel is tiled across `npcs` NPCs.
    """

    spec: CardSpec
    npcs: int
    data_bytes: int
    weight_bytes: int
    sums_bytes: int
    staging_bytes: int

    @classmethod
    def for_kernel(cls, spec: CardSpec, npcs: int, l1: range, staging: range | None) -> "Budget":
        """Half of each, for double buffering, and little enough for every NPC in one phase."""
        staging_bytes = len(staging or ()) // STAGING_BUFFERS // spec.npcs_per_cluster
        # One share more, for what the end of the ring wastes.
        weight_bytes = min(spec.l1_weight_bytes // 2, len(weight_ring(spec)) // 2 // (npcs + 1))
        sums_bytes = len(divide(range(spec.im_bytes), 2)[0])
        return cls(spec, npcs, len(l1) // 2, weight_bytes, sums_bytes, staging_bytes)
