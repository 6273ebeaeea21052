"""The kinds of fault, and the fault log in each NPC cluster's folder.

The log holds times, not states. Health is a function of the log and the clock, so recovery needs no
running process, and a fault outlives every process.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from npu.errors import DeviceError
from npu.hardware.state.node import Cluster
from npu.hardware.state.statefile import read_document, stored_count, write_document

FAULTS_FILE = "faults.json"


class Kind(StrEnum):
    ECC_CORRECTABLE = "ecc-correctable"
    ECC_UNCORRECTABLE = "ecc-uncorrectable"
    HANG = "hang"
    OVERHEAT = "overheat"
    LOST = "lost"


@dataclass(frozen=True)
class FaultTraits:
    """A fault that needs no reset recovers by itself, one hold time after it ends."""

    symptom: str
    needs_reset: bool = False
    takes_card: bool = False  # It stops all the NPC clusters of its card.


TRAITS = {
    Kind.ECC_CORRECTABLE: FaultTraits("too many correctable ECC errors", needs_reset=True),
    Kind.ECC_UNCORRECTABLE: FaultTraits("an uncorrectable ECC error", needs_reset=True),
    Kind.HANG: FaultTraits("the watchdog caught a hung NPC"),
    Kind.OVERHEAT: FaultTraits("the card overheated", takes_card=True),
    Kind.LOST: FaultTraits("the card fell off the bus", takes_card=True),
}


@dataclass(frozen=True)
class Fault:
    """One fault that stops a cluster. Times are Unix times; with no end, it lasts indefinitely."""

    kind: Kind
    start_ns: int
    end_ns: int | None
    noticed_ns: int  # Later than the start for a hang, which only the watchdog can notice.
    hold_ns: int

    def is_active(self, now_ns: int) -> bool:
        return self.end_ns is None or now_ns < self.end_ns

    @property
    def over_ns(self) -> int | None:
        """When the cluster recovers: at the fault's end, plus the hold time if it was detected."""
        if self.end_ns is None:
            return None
        return self.end_ns + (self.hold_ns if self.end_ns > self.noticed_ns else 0)

    def is_over(self, now_ns: int) -> bool:
        return self.over_ns is not None and now_ns >= self.over_ns


@dataclass(frozen=True)
class FaultLog:
    """A cluster's faults. What concerns the whole card is in the log of each of its clusters."""

    faults: tuple[Fault, ...] = ()
    correctable_errors: int = 0  # Since the last reset.
    failures_ns: tuple[int, ...] = ()  # When the card last failed, on any cluster.
    quarantined: bool = False
    totals: Mapping[Kind, int] = field(default_factory=dict)  # Ever, resets included.


def read_log(cluster: Cluster) -> FaultLog:
    """A cluster without the file has never had a fault. Raises DeviceError if it is broken."""
    path = cluster.folder / FAULTS_FILE
    if not path.exists():
        return FaultLog()
    document = read_document(path)
    try:
        return FaultLog(
            faults=tuple(map(_parse_fault, document["faults"])),
            correctable_errors=stored_count(document["correctable_errors"]),
            failures_ns=tuple(map(stored_count, document["failures_ns"])),
            quarantined=bool(document["quarantined"]),
            totals={kind: stored_count(document["totals"].get(kind, 0)) for kind in Kind},
        )
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DeviceError(f"{path} is not a record of faults") from error


def _parse_fault(stored: dict[str, Any]) -> Fault:
    end_ns = None if stored["end_ns"] is None else stored_count(stored["end_ns"])
    start_ns, noticed_ns, hold_ns = (
        stored_count(stored[key]) for key in ("start_ns", "noticed_ns", "hold_ns")
    )
    return Fault(Kind(stored["kind"]), start_ns, end_ns, noticed_ns, hold_ns)


def write_log(cluster: Cluster, log: FaultLog) -> None:
    write_document(cluster.folder / FAULTS_FILE, asdict(log))
