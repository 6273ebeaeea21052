"""The node side of faults: injecting them, ending them, and resetting a card."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from npu.errors import DeviceError, InputError
from npu.hardware.faults.health import health_at
from npu.hardware.faults.records import TRAITS, Fault, FaultLog, Kind, read_log, write_log
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import Cluster, cluster_folder, find_clusters, read_cluster
from npu.hardware.state.slots import exclusive
from npu.hardware.state.statefile import NewerStateError, read_document, write_document

_POLICY_FILE = "policy.json"
_NS_PER_S = 1_000_000_000
_WATCHDOG_NS = _NS_PER_S


@dataclass(frozen=True)
class HealthPolicy:
    """How a node's cards respond to faults. A change applies to faults injected after it."""

    hold_s: float = 10.0  # How long a cluster stays dead after its fault has ended.
    ecc_threshold: int = 100  # This many correctable errors since a reset are fatal.
    quarantine_failures: int = 5  # This many failures in the window quarantine a card.
    quarantine_window_s: float = 600.0


def write_policy(state_dir: Path, policy: HealthPolicy) -> None:
    write_document(state_dir / _POLICY_FILE, asdict(policy))


def _read_policy(state_dir: Path) -> HealthPolicy:
    path = state_dir / _POLICY_FILE
    stored = read_document(path) if path.exists() else {}
    values = {each.name: stored.get(each.name, each.default) for each in fields(HealthPolicy)}
    for name, value in values.items():
        if not isinstance(value, int | float) or not 0 <= value < 2**31:
            raise DeviceError(f'{path}: "{name}" must be a number that is not negative')
    return HealthPolicy(**values)


def inject(
    state_dir: Path,
    kind: Kind,
    target: int | ClusterId,
    now_ns: int,
    duration_s: float | None = None,
    count: int = 1,
) -> None:
    """Inject a fault in a card, by number, or one cluster. `count` is for correctable errors."""
    traits = TRAITS[kind]
    if traits.takes_card and isinstance(target, ClusterId):
        raise InputError(f"{kind} takes a whole card; name card {target.card}, not a cluster")
    if duration_s is not None and traits.needs_reset:
        raise InputError(f"{kind} lasts until the card is reset, so it takes no duration")
    if duration_s is not None and not 0 < duration_s < 2**31:
        raise InputError(f"a duration must be a positive number of seconds, not {duration_s}")
    if not 0 < count < 2**31 or (count != 1 and kind is not Kind.ECC_CORRECTABLE):
        raise InputError(f"a count must be positive, and is only for {Kind.ECC_CORRECTABLE}")
    policy = _read_policy(state_dir)
    fault = Fault(
        kind,
        start_ns=now_ns,
        end_ns=None if duration_s is None else now_ns + round(duration_s * _NS_PER_S),
        noticed_ns=now_ns + (_WATCHDOG_NS if kind is Kind.HANG else 0),
        hold_ns=round(policy.hold_s * _NS_PER_S),
    )
    with _editing_logs(state_dir, target) as (logs, chosen):
        failed = False
        for cluster in chosen:
            before = logs[cluster]
            logs[cluster] = _with_fault(before, fault, count, policy)
            was, now = (health_at(x, 0, fault.noticed_ns).problem for x in (before, logs[cluster]))
            failed |= bool(now and not was)
        if failed:
            logs.update({each: _with_failure(log, now_ns, policy) for each, log in logs.items()})


def _with_fault(log: FaultLog, fault: Fault, count: int, policy: HealthPolicy) -> FaultLog:
    kind = fault.kind
    log = replace(log, totals={**log.totals, kind: log.totals.get(kind, 0) + count})
    if kind is Kind.ECC_CORRECTABLE:
        log = replace(log, correctable_errors=log.correctable_errors + count)
        if log.correctable_errors < policy.ecc_threshold:
            return log
    # One of each kind is enough: a second can only make the first last longer.
    faults = {each.kind: each for each in log.faults if not each.is_over(fault.start_ns)}
    if earlier := faults.get(kind):
        end_ns = earlier.end_ns and fault.end_ns and max(earlier.end_ns, fault.end_ns)
        fault = replace(earlier, end_ns=end_ns)
    return replace(log, faults=tuple((faults | {kind: fault}).values()))


def _with_failure(log: FaultLog, now_ns: int, policy: HealthPolicy) -> FaultLog:
    since_ns = now_ns - policy.quarantine_window_s * _NS_PER_S
    failures_ns = (*(each for each in log.failures_ns if each > since_ns), now_ns)
    quarantined = log.quarantined or len(failures_ns) >= policy.quarantine_failures
    return replace(log, failures_ns=failures_ns, quarantined=quarantined)


def clear(state_dir: Path, target: int | ClusterId, now_ns: int) -> None:
    """End the faults that need no reset, of a card or of one cluster. The hold time starts now."""
    whole_card = not isinstance(target, ClusterId)

    def ended(fault: Fault) -> Fault:
        traits = TRAITS[fault.kind]
        chosen = whole_card or not traits.takes_card
        ends = chosen and not traits.needs_reset and fault.is_active(now_ns)
        return replace(fault, end_ns=now_ns) if ends else fault

    with _editing_logs(state_dir, target) as (logs, clusters):
        for cluster in clusters:
            logs[cluster] = replace(logs[cluster], faults=tuple(map(ended, logs[cluster].faults)))


def reset_card(state_dir: Path, card: int) -> None:
    """End every fault and the quarantine, at once. Holders keep their memory, and totals stay."""
    clusters = _card_clusters(state_dir, card)
    with exclusive(clusters[0].folder.parent):
        logs = {cluster: _after_reset(cluster) for cluster in clusters}
        for cluster, log in logs.items():
            write_log(cluster, log)


def _after_reset(cluster: Cluster) -> FaultLog:
    try:
        return FaultLog(totals=read_log(cluster).totals)
    except NewerStateError:
        raise
    except DeviceError:
        return FaultLog()


@contextmanager
def _editing_logs(
    state_dir: Path, target: int | ClusterId
) -> Iterator[tuple[dict[Cluster, FaultLog], list[Cluster]]]:
    """Yield the logs of the target's whole card, to edit in place, and the target's clusters."""
    clusters = _card_clusters(state_dir, target.card if isinstance(target, ClusterId) else target)
    chosen = [each for each in clusters if target in (each.id, each.id.card)]
    if not chosen:
        raise InputError(f"there is no {target}")
    with exclusive(clusters[0].folder.parent):
        logs = {cluster: read_log(cluster) for cluster in clusters}
        yield logs, chosen
        for cluster, log in logs.items():
            write_log(cluster, log)


def _card_clusters(state_dir: Path, card: int) -> list[Cluster]:
    present = find_clusters(state_dir)
    own = [each for each in present if each.card == card]
    if not own:
        cards = ", ".join(map(str, sorted({each.card for each in present}))) or "none"
        raise InputError(f"there is no card {card} in {state_dir}; it has {cards}")
    if not all(os.access(cluster_folder(state_dir, each), os.W_OK) for each in own):
        raise DeviceError(
            f"only the node side can change card {card}: run this as the user who made it, "
            "or in the device plugin's pod"
        )
    return [read_cluster(state_dir, each) for each in own]
