"""The sequences of one model: whose turn it is in each, its state, and how it ends."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from npu.hardware.access.holder import HeldCluster
from serving.core.config import SequenceBatching
from serving.core.request import SequenceKey, SequenceRequest
from serving.engines.sequences.state import State
from serving.errors import QueueFullError, UnknownSequenceError
from serving.telemetry.sequences import Ending, SequenceSeries

# So many of the latest endings are kept, to tell a late request what became of its sequence.
_REMEMBERED = 1024


@dataclass(eq=False)
class Slot:
    """It exists while its sequence has state or requests. One request at a time holds `turn`."""

    key: SequenceKey
    state: State | None = None
    requests: set[SequenceRequest] = field(default_factory=set)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    idle_timer: asyncio.TimerHandle | None = None


class SequenceTable:
    """Use it from one event loop. `load` counts the states on each NPC cluster."""

    def __init__(self, settings: SequenceBatching, series: SequenceSeries) -> None:
        self._settings, self._series = settings, series
        self._slots: dict[SequenceKey, Slot] = {}
        self._endings: dict[SequenceKey, Ending] = {}
        self.load: Counter[HeldCluster] = Counter()
        self.is_empty = asyncio.Event()
        self.is_empty.set()

    def enter(self, request: SequenceRequest) -> Slot:
        """The sequence is not idle until the request leaves."""
        if (slot := self._slots.get(request.key)) is None:
            if not request.start:
                raise self.unknown(request)
            self._check_room()
            slot = self._slots[request.key] = Slot(request.key)
            self.is_empty.clear()
        if slot.idle_timer:
            slot.idle_timer.cancel()
        slot.requests.add(request)
        return slot

    def leave(self, slot: Slot, request: SequenceRequest) -> None:
        slot.requests.remove(request)
        if slot.state and not slot.requests:
            loop, timeout_s = asyncio.get_running_loop(), self._settings.idle_timeout_s
            slot.idle_timer = loop.call_later(timeout_s, self._expire, slot)
        self._drop_if_unused(slot)

    def set_state(self, slot: Slot, state: State | None) -> None:
        for each, sign in ((slot.state, -1), (state, 1)):
            if each:
                self.load[each.npc_cluster] += sign
                self._series.active.inc(sign)
                self._series.state_bytes.inc(sign * each.size_bytes)
        if slot.state:
            slot.state.close()
        slot.state = state
        self._endings.pop(slot.key, None)

    def end(self, slot: Slot, ending: Ending) -> None:
        if slot.state:
            self.set_state(slot, None)
            self._series.ends[ending].inc()
            self._endings[slot.key] = ending
            if len(self._endings) > _REMEMBERED:
                del self._endings[next(iter(self._endings))]
        self._drop_if_unused(slot)

    def end_all(self, ending: Ending) -> None:
        for slot in list(self._slots.values()):
            self.end(slot, ending)

    def unknown(self, request: SequenceRequest) -> UnknownSequenceError:
        causes = {
            Ending.FINISHED: "it has ended",
            Ending.IDLE: f"it had no request for {self._settings.idle_timeout_s:g} s, "
            "which is the model's max_sequence_idle_microseconds",
            Ending.FAULT: "its state was lost in a fault of its NPC cluster",
        }
        ending = self._endings.get(request.key)
        return UnknownSequenceError(request, causes.get(ending, "") if ending else "")

    def _check_room(self) -> None:
        limit = self._settings.max_sequences
        if len(self._slots) >= limit:
            # The oldest on each NPC cluster is the first to be lost, so it speaks for the others.
            states = [x.state for x in reversed(self._slots.values()) if x.state]
            if any(each.is_lost for each in {x.npc_cluster: x for x in states}.values()):
                for slot in [x for x in self._slots.values() if x.state and x.state.is_lost]:
                    self.end(slot, Ending.FAULT)
        if len(self._slots) >= limit:
            raise QueueFullError(
                f"the model has {limit} active sequences, which is its limit; try again later"
            )

    def _expire(self, slot: Slot) -> None:
        self.end(slot, Ending.FAULT if slot.state and slot.state.is_lost else Ending.IDLE)

    def _drop_if_unused(self, slot: Slot) -> None:
        if not (slot.state or slot.requests):
            if slot.idle_timer:
                slot.idle_timer.cancel()
            del self._slots[slot.key]
            if not self._slots:
                self.is_empty.set()
