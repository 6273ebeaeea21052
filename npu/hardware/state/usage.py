"""An NPC cluster's memory use, utilisation and counters, summed over its slots."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from npu.errors import DeviceError
from npu.hardware.state.node import Cluster
from npu.hardware.state.slots import Counters, Slot, SlotRecord, read_slots
from npu.hardware.state.statefile import read_document, stored_count, write_document

_TOTALS_FILE = "totals.json"


@dataclass(frozen=True)
class Usage:
    """A cluster at one moment. `utilisation` and `activity` are as in `LoadAverage`."""

    holders: tuple[SlotRecord, ...]
    utilisation: float
    activity: float
    counters: Counters

    @property
    def reserved_bytes(self) -> int:
        return sum(holder.reserved_bytes for holder in self.holders)


def read_usage(cluster: Cluster, now_ns: int) -> Usage:
    slots = read_slots(cluster.holders_folder)
    totals = _merged_with(kept_totals(cluster), slots)
    loads = [slot.record.load.at(now_ns) for slot in slots]
    busy = sum(load.share for load in loads)
    return Usage(
        holders=tuple(slot.record for slot in slots if slot.held),
        utilisation=min(1.0, busy),
        activity=min(1.0, sum(load.activity for load in loads) / max(busy, 1.0)),
        counters=reduce(Counters.plus, totals.values(), Counters()),
    )


def keep_totals(cluster: Cluster) -> None:
    """On the node side: copy each slot's counters to a file that no holder can corrupt."""
    add_to_totals(cluster, read_slots(cluster.holders_folder))


def add_to_totals(cluster: Cluster, slots: Iterable[Slot]) -> None:
    kept = kept_totals(cluster)
    totals = _merged_with(kept, (slot for slot in slots if any(slot.record.counters)))
    if totals != kept:
        stored = {name: counters._asdict() for name, counters in totals.items()}
        write_document(cluster.folder / _TOTALS_FILE, {"slots": stored})


def kept_totals(cluster: Cluster) -> dict[str, Counters]:
    """The highest counters that the node side has seen in each slot, if it has kept any."""
    try:
        slots = read_document(cluster.folder / _TOTALS_FILE)["slots"]
        return {
            name: Counters(*(stored_count(kept.get(field, 0)) for field in Counters._fields))
            for name, kept in slots.items()
        }
    except (DeviceError, KeyError, AttributeError, TypeError, ValueError, OverflowError):
        return {}


def _merged_with(kept: dict[str, Counters], slots: Iterable[Slot]) -> dict[str, Counters]:
    return kept | {
        slot.name: slot.record.counters.at_least(kept.get(slot.name, Counters())) for slot in slots
    }
