"""Charges the large arrays that a run makes to the budget of host memory.

Each `budget` here is one run's own, a child of the process's, so it knows what that run holds.
"""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence

from npu.isa.dtypes import Array, DType
from npu.isa.memory import empty
from npu.isa.program import Program
from npu.isa.tile import Shape
from npu.memory_budget import MemoryBudget
from npu.runtime.programs.executables import Executable

CHARGED_FROM_BYTES = 1 << 16


def _charge(arrays: Iterable[Array], budget: MemoryBudget) -> None:
    """For new arrays, before their pages are touched. Each is charged until its last view goes."""
    if budget.most_bytes == math.inf:
        return
    for array in arrays:
        if array.nbytes >= CHARGED_FROM_BYTES:
            reservation = budget.reserve(array.nbytes, "an output of this run")
            weakref.finalize(array if array.base is None else array.base, reservation.release)


def charged_array(dtype: DType, shape: Shape, budget: MemoryBudget) -> Array:
    check_can_fit(math.prod(shape) * dtype.size_bytes, budget)
    _charge([array := empty(dtype, shape)], budget)
    return array


def check_can_fit(size_bytes: int, budget: MemoryBudget) -> None:
    """A run must not be told to try again if what it holds itself leaves no room for the rest."""
    if (total_bytes := budget.used_bytes + size_bytes) > budget.most_bytes:
        budget.reserve(total_bytes, "this run").release()


def arena_bytes(executable: Executable) -> int:
    """How much of its DDR a launch touches. Zero-copy inputs and outputs are not in the arena."""
    frame = executable.frame
    bound = frame.inputs + frame.outputs if executable.executor.is_zero_copy else ()
    twice_bytes = state_bytes(executable) if executable.states else 0
    return max(frame.ddr_bytes - sum(tile.size_bytes for tile in bound) + twice_bytes, 0)


def state_bytes(executable: Executable) -> int:
    """The size of the state that it updates outside the arena."""
    outputs, is_outside = executable.frame.outputs, executable.executor.is_zero_copy
    return sum(outputs[n].size_bytes for n in executable.states) if is_outside else 0


def launch_outputs(
    frame: Program, into: Mapping[int, Array], beside_bytes: int, budget: MemoryBudget
) -> list[Array]:
    """The arrays that one launch writes: those of `into`, and new ones for the other outputs."""
    new = {n: empty(x.dtype, x.shape) for n, x in enumerate(frame.outputs) if n not in into}
    check_can_fit(beside_bytes + sum(each.nbytes for each in new.values()), budget)
    _charge(new.values(), budget)
    return [into[n] if n in into else new[n] for n in range(len(frame.outputs))]


def batch_outputs(
    part: Executable, rows: int, wanted: Sequence[int], budget: MemoryBudget, at_once: int = 1
) -> dict[int, Array]:
    """A whole batch's outputs, by position. Launches like `part` write their rows in place."""
    tiles = part.frame.outputs
    wholes = {n: tiles[n]._replace(shape=(rows, *tiles[n].shape[1:])) for n in wanted}
    part_bytes = arena_bytes(part) + sum(
        x.size_bytes for n, x in enumerate(tiles) if n not in wholes
    )
    check_can_fit(sum(x.size_bytes for x in wholes.values()) + at_once * part_bytes, budget)
    return {n: charged_array(x.dtype, x.shape, budget) for n, x in wholes.items()}
