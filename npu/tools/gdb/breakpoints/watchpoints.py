"""Watchpoints: the breakpoints that stop after an instruction, because of what it wrote."""

from collections.abc import Callable
from functools import partial

import numpy as np

from npu.emulator.reference import Place
from npu.isa.dtypes import Array
from npu.isa.status import Status
from npu.isa.tile import Tile
from npu.tools.gdb.breakpoints import nans
from npu.tools.gdb.breakpoints.breakpoint import OVERFLOW, Breakpoint
from npu.tools.gdb.debuggee.launch import Launch
from npu.tools.gdb.tile_syntax import format_index, format_value

# Called once the instruction has run, it returns a message if the run should stop.
Check = Callable[[], str | None]


def watch(breakpoint: Breakpoint, launch: Launch, place: Place, is_first_nan: bool) -> Check | None:
    """Call before the instruction runs. None if it cannot concern this breakpoint."""
    if breakpoint.kind == OVERFLOW:
        return partial(_overflow, launch)
    if breakpoint.kind and (before := nans.snapshot(launch, place)):
        return partial(nans.find, breakpoint.kind, launch, place, before, is_first_nan)
    if (tile := breakpoint.tile) and _may_change(tile, launch, place):
        now = launch.array(tile, place.owner.npc)
        return partial(_change, tile, now.copy(), now)
    return None


def _overflow(launch: Launch) -> str | None:
    if launch.ending is None or launch.ending.status is not Status.OVERFLOW:
        return None
    return "this instruction overflows FP16, which ends the program"


def _may_change(tile: Tile, launch: Launch, place: Place) -> bool:
    """A later program than the one it was set in may have too little DDR to hold it."""
    target = place.instruction.target
    (start, stop), (first, last) = tile.extent, target.extent
    is_near = target.space is tile.space and first < stop and start < last
    return is_near and stop <= launch.program.size_of(tile.space)


def _change(tile: Tile, old: Array, new: Array) -> str | None:
    bits = f"u{old.itemsize}"  # A NaN is not equal to itself.
    if not len(changed := np.argwhere(old.view(bits) != new.view(bits))):
        return None
    index = tuple(changed[0])
    others = f", and {len(changed) - 1:,} more" if len(changed) > 1 else ""
    values = f"from {format_value(old[index])} to {format_value(new[index])}"
    return f"this instruction changes {tile}{format_index(index)} {values}{others}"
