"""An NPC cluster's health, computed from its fault log and the clock."""

import os
from dataclasses import dataclass, field

from npu.errors import DeviceError
from npu.hardware.faults.records import FAULTS_FILE, TRAITS, FaultLog, Kind, read_log
from npu.hardware.state.node import Cluster
from npu.hardware.state.statefile import NewerStateError


@dataclass(frozen=True)
class Health:
    """`problem` says why the cluster is dead, in words that change only when its state does.

    `active` is the faults in effect now. It is empty during the hold time after a fault, and has a
    hang even before the watchdog detects it. `since_ns` is the Unix time at which the cluster died,
    if its fault log tells.
    """

    problem: str | None = None
    active: frozenset[Kind] = frozenset()
    since_ns: int | None = field(default=None, compare=False)


HEALTHY = Health()
_DESTRUCTIVE = (Kind.ECC_UNCORRECTABLE, Kind.OVERHEAT, Kind.LOST)


def read_health(cluster: Cluster, now_ns: int) -> Health:
    return HealthReader(cluster).at(now_ns)


def health_at(log: FaultLog, card: int, now_ns: int) -> Health:
    if not log.faults and not log.quarantined:
        return HEALTHY
    active = frozenset(fault.kind for fault in log.faults if fault.is_active(now_ns))
    fatal = [f for f in log.faults if now_ns >= f.noticed_ns and not f.is_over(now_ns)]
    reasons = [TRAITS[kind].symptom for kind in dict.fromkeys(fault.kind for fault in fatal)]
    onsets_ns = [fault.noticed_ns for fault in fatal]
    if log.quarantined:
        reasons.append("the card keeps failing, so it is quarantined")
        onsets_ns += log.failures_ns[-1:]
    if log.quarantined or any(TRAITS[fault.kind].needs_reset for fault in fatal):
        reasons.append(_reset_advice(card))
    return Health("; ".join(reasons) or None, active, min(onsets_ns, default=None))


def _reset_advice(card: int) -> str:
    return f"reset it on its node with `stc smi -r -i {card}`"


class HealthReader:
    """For polling: it parses the fault log again only when the file has been replaced."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._path = str(cluster.folder / FAULTS_FILE)
        self._cached: tuple[tuple[int, int, int] | None, FaultLog] = (None, FaultLog())

    def at(self, now_ns: int) -> Health:
        if not os.access(self._path, os.F_OK):  # The usual case, checked at every launch.
            return HEALTHY
        card = self._cluster.id.card
        try:
            return health_at(self._log(), card, now_ns)
        except NewerStateError as error:
            return Health(str(error))
        except DeviceError as error:
            return Health(f"{error}; {_reset_advice(card)}")

    def losses(self) -> int:
        """How many faults have ever destroyed what its DDR held. A reset does not lower it."""
        if not os.access(self._path, os.F_OK):
            return 0
        try:
            return sum(self._log().totals.get(kind, 0) for kind in _DESTRUCTIVE)
        except DeviceError:  # Then it is dead, which `at` reports.
            return 0

    def _log(self) -> FaultLog:
        try:
            status = os.stat(self._path)  # noqa: PTH116 (a Path would double the cost)
        except OSError as error:
            raise DeviceError(f"cannot read {self._path}: {error.strerror}") from error
        stamp = (status.st_ino, status.st_ctime_ns, status.st_size)
        cached_stamp, log = self._cached
        if stamp != cached_stamp:
            log = read_log(self._cluster)
            self._cached = (stamp, log)
        return log
