"""Breakpoints and watchpoints, which stop before and after an instruction, and their syntax."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from npu.emulator.reference import Place
from npu.errors import InputError, plain, quoted
from npu.isa.dtypes import Array
from npu.isa.origins import Source, source_of
from npu.isa.program import DMA_IN, DMA_OUT
from npu.isa.status import Status
from npu.isa.tile import Tile
from npu.tools.gdb.breakpoints import nans
from npu.tools.gdb.debuggee.launch import Launch
from npu.tools.gdb.debuggee.targets import Target
from npu.tools.gdb.tile_syntax import format_index, format_value

OVERFLOW = "overflow"
VALUES = nans.KINDS | {OVERFLOW: "an FP16 overflow"}

_NUMBER = r"(?:0|[1-9][0-9]{0,8})"
_PLACE = re.compile(rf"\*\s*({_NUMBER}/(?:{DMA_IN}|{DMA_OUT}|npc{_NUMBER})/{_NUMBER})")
_LINE = re.compile(r"(?:(.+\.py):)?(\d{1,9})")
_SCOPE = re.compile(r"(?:^|\s)(cluster|npc)\s+(\d{1,9})$")


class Scope(NamedTuple):
    """A filter on the NPC cluster and the NPC. None matches any."""

    cluster: int | None = None
    npc: int | None = None

    @classmethod
    def split(cls, text: str) -> tuple[str, "Scope"]:
        """Take `cluster N` and `npc N` off the end of a command."""
        numbers: dict[str, int] = {}
        while (found := _SCOPE.search(text)) and found[1] not in numbers:
            text, numbers[found[1]] = text[: found.start()].rstrip(), int(found[2])
        return text, cls(**numbers)

    def holds(self, launch: Launch, place: Place) -> bool:
        return self.cluster in (None, launch.cluster) and self.npc in (None, place.owner.npc)

    def __str__(self) -> str:
        return " ".join(f"{name} {n}" for name, n in self._asdict().items() if n is not None)


@dataclass
class Breakpoint:
    """One of `node`, `source`, `place`, `kind` and `tile` is set. A `kind` is a key of `VALUES`.

    `fused_into` is the node whose instructions compute `node` in this run, which may be itself.
    """

    scope: Scope
    node: str | None = None
    source: Source | None = None
    place: str | None = None
    kind: str | None = None
    tile: Tile | None = None
    fused_into: str | None = None
    is_temporary: bool = False
    is_enabled: bool = True
    hits: int = 0
    hits_to_ignore: int = 0

    @classmethod
    def parse(cls, text: str, scope: Scope, target: Target, path: str | None) -> "Breakpoint":
        """A line with no file is in `path`."""
        if text in VALUES:
            return cls(scope, kind=text)
        if text.startswith("*") and text not in target.nodes:
            if not (found := _PLACE.fullmatch(text)):
                raise InputError(f"expected an instruction such as *2/npc0/5, got {quoted(text)}")
            return cls(scope, place=found[1])
        if text not in target.nodes and (found := _LINE.fullmatch(text)):
            if not (path := found[1] or path):
                raise InputError(f"say which file line {text} is in, as FILE.py:{text}")
            return cls(scope, source=Source(path, int(found[2])))
        try:
            node = json.loads(text) if text.startswith('"') else text
        except ValueError:
            raise InputError(f"{quoted(text)} is not a name in double quotes") from None
        target.check_node(node)
        return cls(scope, node=node)

    def stops_before(self, launch: Launch, place: Place, target: Target) -> bool:
        if self.node is not None:
            if (begun := launch.begins(place, self.scope.npc)) is None:
                return False
            # Settled once: in a later part of a split model, any node would seem to contain it.
            self.fused_into = self.fused_into or target.fused_into(self.node, launch.nodes)
            return begun == (self.node if self.node in launch.nodes else self.fused_into)
        if self.source is not None:
            source = source_of(place.instruction.origin)
            return source is not None and _is_same_line(source, self.source)
        return self.place is not None and self.place == str(place)

    def watch(
        self, launch: Launch, place: Place, is_first_nan: bool
    ) -> Callable[[], str | None] | None:
        """Call before an instruction runs. The result, called after it, says why to stop."""
        if self.kind == OVERFLOW:
            return partial(_overflow, launch)
        if self.kind and (before := nans.snapshot(launch, place)):
            return partial(nans.find, self.kind, launch, place, before, is_first_nan)
        if self.tile and _may_change(self.tile, launch, place):
            now = launch.array(self.tile, place.owner.npc)
            return partial(_change, self.tile, now.copy(), now)
        return None

    def __str__(self) -> str:
        if self.kind is not None:
            where = VALUES[self.kind]
        elif self.tile is not None:
            where = f"a change of {self.tile}"
        elif self.node is not None:
            fused = self.fused_into not in (None, self.node)
            where = f"node {quoted(self.node)}" + f", fused into {quoted(self.fused_into)}" * fused
        else:
            where = plain(self.source or f"*{self.place}")
        return f"{where}, on {self.scope}" if str(self.scope) else where


def _is_same_line(one: Source, other: Source) -> bool:
    """Either path may be a suffix of the other."""
    if one.line != other.line:
        return False
    paths = (reversed([x for x in PurePath(each.path).parts if x != ".."]) for each in (one, other))
    return all(a == b for a, b in zip(*paths, strict=False))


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
