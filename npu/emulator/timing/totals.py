"""Sums over a timeline's events, or over any part of them."""

from collections.abc import Iterable
from typing import cast

from npu.emulator.timing.timeline import Event
from npu.hardware.spec import CardSpec
from npu.isa.costs import Engine, Move, moved_bytes
from npu.isa.instructions import Copy
from npu.isa.tile import Space

_LINK_OF_ROUTE = {
    (Space.WEIGHTS, Space.LLB): "weights_from_ddr",
    (Space.DDR, Space.LLB): "activations_from_ddr",
    (Space.LLB, Space.DDR): "activations_to_ddr",
    (Space.LLB, Space.L1): "from_llb",
    (Space.L1, Space.LLB): "to_llb",
}
LINKS = tuple(_LINK_OF_ROUTE.values())
NPC_ENGINES = (Engine.MME, Engine.VME, Engine.MTE)


def busy_cycles(events: Iterable[Event], spec: CardSpec) -> dict[Engine, float]:
    """For an NPC's engines, the mean over all the cluster's NPCs."""
    busy = dict.fromkeys(Engine, 0.0)
    for event in events:
        busy[event.engine] += event.end - event.start
    for engine in NPC_ENGINES:
        busy[engine] /= spec.npcs_per_cluster
    return busy


def link_bytes(events: Iterable[Event]) -> dict[str, int]:
    """By each of `LINKS`. Those of LLB are the NPCs' transfers, with a broadcast counted once."""
    moved = dict.fromkeys(LINKS, 0)
    listeners: dict[int, int | None] = {}  # For each phase, the NPC whose broadcasts count.
    for phase, npc, engine, _, _, instruction in events:
        if engine is Engine.MME or engine is Engine.VME:
            continue
        move = cast(Move, instruction)
        if isinstance(move, Copy) and move.broadcast and listeners.setdefault(phase, npc) != npc:
            continue
        if link := _LINK_OF_ROUTE.get((move.reads[0].space, move.target.space)):
            moved[link] += moved_bytes(move)
    return moved
