"""Formats the debugger's state: the current location, disassembly, source and tables."""

import linecache
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from npu.emulator.reference import Place
from npu.errors import InputError, plain, quoted
from npu.hardware.spec import format_size
from npu.isa.disassembler import format_instruction
from npu.isa.origins import Source, node_of, source_of
from npu.isa.tile import Space, Tile
from npu.tools.gdb.debuggee.launch import Launch
from npu.tools.gdb.debugger import Debugger

_AROUND = 5  # Instructions or lines that a listing has on each side.


def stop(debugger: Debugger, reason: str | None) -> Iterator[str]:
    """`reason` is as `Debugger.resume` gives it."""
    if reason is None:
        yield "The run has ended."
        for number, each in debugger.breakpoints.items():
            if each.is_enabled and not each.hits:
                yield f"Breakpoint {number} was not hit: {each}"
    elif reason:
        yield reason
    if debugger.launch:
        yield from where(debugger)


def where(debugger: Debugger) -> Iterator[str]:
    launch, place = debugger.stopped(), debugger.place
    if place is None:
        yield f"cluster {launch.cluster}, npc{debugger.npc}, with nothing to run before the barrier"
        return
    yield f"cluster {launch.cluster}, {place.owner.name}{_origin(place, ', in ')}"
    source = source_of(place.instruction.origin)
    if source and (text := _source_line(source, debugger.source_folders)):
        yield text
    yield _instruction(debugger, place)


def listing(debugger: Debugger, text: str) -> Iterator[str]:
    """Around the current instruction, or all of `PHASE`, `PHASE/LIST` or the program."""
    phases, here = debugger.stopped().program.phases, debugger.place
    if not text:
        if here is None:
            raise InputError("this NPC has no instruction now; give a phase, as `disassemble 2`")
        positions = range(len(here.owner.instructions))
        near = positions[max(here.position - _AROUND, 0) : here.position + _AROUND + 1]
        places = [here._replace(position=n) for n in near]
    elif found := re.fullmatch(r"all|\*?(\d{1,9})(?:/([\w.]+))?", text):
        places = [
            Place(number, owner, position)
            for number, phase in enumerate(phases)
            if found[1] is None or number == int(found[1])
            for owner in phase.lists
            if found[2] in (None, owner.name)
            for position in range(len(owner.instructions))
        ]
    else:
        raise InputError(f"expected a phase, a list such as 2/npc0, or all; got {quoted(text)}")
    if not places:
        last = len(phases) - 1
        raise InputError(f"{quoted(text)} has no instructions; the phases are 0 to {last}")
    return (_instruction(debugger, place) + _origin(place, "  ; ") for place in places)


def source_listing(around: Source, current: Source | None, folders: Sequence[Path]) -> list[str]:
    lines = []
    for number in range(max(around.line - _AROUND, 1), around.line + _AROUND + 1):
        if text := _source_line(source := around._replace(line=number), folders):
            lines.append(f"{'=>' if source == current else '':3}{text}")
    if not lines:
        raise InputError(f"cannot read {plain(around)}; name its folder with `directory FOLDER`")
    return lines


def named_tiles(launch: Launch, place: Place | None) -> dict[str, Tile]:
    """The instruction's operands, and the program's."""
    tiles = {}
    if place is not None:
        tiles["out"] = place.instruction.target
        tiles |= {f"in{n}": each for n, each in enumerate(place.instruction.reads)}
    tiles |= {f"input{n}": each for n, each in enumerate(launch.program.inputs)}
    return tiles | {f"output{n}": each for n, each in enumerate(launch.program.outputs)}


def _breakpoints(debugger: Debugger) -> Iterator[str]:
    if not debugger.breakpoints:
        yield "No breakpoints."
    for number, each in debugger.breakpoints.items():
        notes = [f"hits: {each.hits}"]
        notes += ["temporary"] * each.is_temporary + ["disabled"] * (not each.is_enabled)
        notes += [f"ignores the next {each.hits_to_ignore}"] * bool(each.hits_to_ignore)
        yield f"{number:<3} {each} ({', '.join(notes)})"


def _nodes(debugger: Debugger) -> Iterator[str]:
    """A script's nodes are known only from the program that it is running."""
    running = () if debugger.target.nodes else debugger.stopped().program.instructions()
    names = debugger.target.nodes or dict.fromkeys(node_of(each.origin) for each in running)
    return map(quoted, filter(None, names))


def _npcs(debugger: Debugger) -> Iterator[str]:
    launch, here = debugger.stopped(), debugger.place
    waiting = launch.stepper.waiting
    focused = here.owner.name if here else f"npc{debugger.npc}"
    names = [f"npc{n}" for n in range(launch.program.spec.npcs_per_cluster)]
    for name in [*(each for each in waiting if each not in names), *names]:
        place = waiting.get(name)
        state = f"before {place}{_origin(place, ', in ')}" if place else "at the barrier"
        yield f"{'*' if name == focused else ' '} {name:8}{state}"


def _clusters(debugger: Debugger) -> Iterator[str]:
    focused = debugger.stopped()
    debugger.admit()
    for number, launch in sorted(debugger.launches.items()):
        state = "at the end of its program"
        if place := next(iter(launch.stepper.waiting.values()), None):
            state = f"in phase {place.phase} of 0 to {len(launch.program.phases) - 1}"
        yield f"{'*' if launch is focused else ' '} cluster {number}  {state}"


def _tiles(debugger: Debugger) -> Iterator[str]:
    tiles = named_tiles(debugger.stopped(), debugger.place)
    return (f"${name:9}{tile}" for name, tile in tiles.items())


def _memories(debugger: Debugger) -> Iterator[str]:
    program = debugger.stopped().program
    for space in Space:
        size_bytes = program.size_of(space)
        yield f"{space:8}ends at {size_bytes:#x} ({format_size(size_bytes)})"


TOPICS: dict[str, Callable[[Debugger], Iterator[str]]] = {
    "breakpoints": _breakpoints,
    "clusters": _clusters,
    "memories": _memories,
    "nodes": _nodes,
    "npcs": _npcs,
    "tiles": _tiles,
}


def _instruction(debugger: Debugger, place: Place) -> str:
    is_current = debugger.place is not None and str(place) == str(debugger.place)
    mark = ("ran" if debugger.has_run else "=>") if is_current else ""
    return f"{mark:4}{place}  {format_instruction(replace(place.instruction, origin=''))}"


def _origin(place: Place, lead: str) -> str:
    origin = place.instruction.origin
    source = source_of(origin)
    at = f" at {plain(source)}" if source else ""
    return f"{lead}{quoted(node_of(origin))}{at}" if origin else ""


def _source_line(source: Source, folders: Sequence[Path]) -> str | None:
    """A .stcm file can name any file, so only Python in a regular file is read."""
    if not source.path.endswith(".py"):
        return None
    # Unlike Path.is_file, this raises nothing for a name that is too long.
    path = next(filter(os.path.isfile, (each / source.path for each in folders)), None)
    if path is None or not (text := linecache.getline(str(path.absolute()), source.line)):
        return None
    return f"{source.line:<4}{plain(text.rstrip().expandtabs())}".rstrip()
