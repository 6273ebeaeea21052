"""This process as a holder of NPC clusters: it reserves their DDR and counts its work on them."""

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from npu.errors import DeviceError, DeviceFullError, DeviceMemoryError
from npu.hardware.access.visibility import (
    STATE_DIR_VARIABLE,
    create_embedded_card,
    visible_clusters,
)
from npu.hardware.faults.health import Health, HealthReader
from npu.hardware.spec import format_size
from npu.hardware.state.node import Cluster, read_cluster
from npu.hardware.state.slots import (
    Counters,
    Process,
    SlotRecord,
    claim_slot,
    exclusive,
    read_slots,
)
from npu.hardware.state.usage import kept_totals

logger = logging.getLogger(__name__)
FULL_ADVICE = "unload a model, or end a process that `stc smi` lists"
_PRESENCE_CHECK_NS = 500_000_000


def held_clusters(environ: Mapping[str, str]) -> tuple["HeldCluster", ...]:
    """Hold every visible cluster, in id order, until the process ends.

    A broken cluster is left out with a warning, unless there is no other.
    """
    state_dir, cluster_ids = visible_clusters(environ)
    is_embedded = STATE_DIR_VARIABLE not in environ
    held, problems = [], []
    for cluster_id in cluster_ids:
        try:
            held.append(_held.hold(read_cluster(state_dir, cluster_id), is_embedded))
        except DeviceError as error:
            problems.append(f"{cluster_id} is unusable: {error}")
    if not held:
        raise DeviceError(problems[0])
    for problem in problems:
        logger.warning("%s", problem)
    return tuple(held)


class Reservation:
    """Part of a cluster's DDR, reserved until it is released or the process ends."""

    def __init__(self, on_release: Callable[["Reservation"], None]) -> None:
        self._on_release = on_release

    def release(self) -> None:
        """Idempotent, and safe in a finalizer: it never waits for a lock."""
        self._on_release(self)


class HeldCluster:
    """One cluster, as held by this process. Thread-safe."""

    def __init__(self, cluster: Cluster, is_embedded: bool) -> None:
        self.id = cluster.id
        self.spec = cluster.spec
        self._cluster, self._is_embedded = cluster, is_embedded
        self._absence: Health | None = None
        self._checked_ns = 0
        self._health = HealthReader(cluster)
        self._lock = threading.Lock()
        self._inherited = False
        self._sizes: dict[Reservation, int] = {}
        self._released: deque[Reservation] = deque()
        self._reserved_bytes = 0
        self._process = Process(os.getpid(), os.uname().nodename, _program_name())
        # Until its first write the slot shows a dead holder's memory, which no one must count.
        with exclusive(cluster.holders_folder):
            self._slot = claim_slot(cluster.holders_folder)
            previous = self._slot.read()
            kept = kept_totals(cluster).get(self._slot.name, Counters())
            self._counters = previous.counters.at_least(kept)
            self._load = previous.load
            self._spare = previous.spare
            self._publish()

    def reserve(self, size_bytes: int, purpose: str, advice: str = FULL_ADVICE) -> Reservation:
        """Reserve DDR for `purpose`, a noun phrase such as 'the weights of "resnet"'.

        `advice` ends the error's message if the cluster is full.
        """
        if self._inherited:
            return self.current().reserve(size_bytes, purpose, advice)
        self._reattach()
        reservation = Reservation(self._release)
        try:
            with exclusive(self._cluster.holders_folder):
                others_bytes = self._reserved_by_others()
                with self._lock:
                    self._publish()
                    free_bytes = max(0, self.spec.ddr_bytes - others_bytes - self._reserved_bytes)
                    if size_bytes > free_bytes:
                        raise self._out_of_memory(size_bytes, purpose, free_bytes, advice)
                    self._sizes[reservation] = size_bytes
                    self._reserved_bytes += size_bytes
                    self._publish()
        finally:
            self._publish_releases()
        return reservation

    def current(self) -> "HeldCluster":
        """This object or, in a forked child, the child's own hold on the same cluster."""
        return _held.hold(self._cluster, self._is_embedded) if self._inherited else self

    def is_stale(self) -> bool:
        """Whether it is a parent process's hold, or its card is removed at this moment."""
        return self._inherited or self._slot.is_deleted()

    def free_bytes(self) -> int:
        """The DDR that no holder has reserved, at this moment."""
        if self._inherited:
            return self.current().free_bytes()
        self._reattach()
        return max(0, self.spec.ddr_bytes - self._reserved_by_others() - self._reserved_bytes)

    def health(self) -> Health:
        now_ns = time.time_ns()
        if abs(now_ns - self._checked_ns) > _PRESENCE_CHECK_NS and not self._inherited:
            self._checked_ns = now_ns
            try:
                self._reattach()
                self._absence = None
            except DeviceError as error:
                self._absence = Health(str(error))
        return self._absence or self._health.at(now_ns)

    def losses(self) -> int:
        """If this count has changed, what was kept in DDR is lost, though the fault may be over."""
        return self._health.losses()

    def record(self, work: Counters) -> None:
        """Count one launch, which has just ended."""
        if self._inherited:
            self.current().record(work)
            return
        with self._lock:
            self._counters = self._counters.plus(work)
            self._load = self._load.after_launch(work, time.time_ns())
            self._publish()
        self._publish_releases()

    def _reattach(self) -> None:
        """If the card was deleted, hold it again with the same reservations, or DeviceError."""
        if not self._slot.is_deleted():
            return
        cluster = self._cluster
        if self._is_embedded:
            create_embedded_card(cluster.state_dir)
        if read_cluster(cluster.state_dir, self.id).spec != self.spec:
            raise DeviceError(f"{self.id} was replaced by another kind; restart this process")
        with exclusive(cluster.holders_folder), self._lock:
            if self._slot.is_deleted():
                self._slot.move_to(claim_slot(cluster.holders_folder))
                self._counters = self._counters.at_least(self._slot.read().counters)
                self._publish()
        self._absence = None
        self._publish_releases()

    def _reserved_by_others(self) -> int:
        slots = read_slots(self._cluster.holders_folder)
        others = (slot for slot in slots if slot.held and slot.name != self._slot.name)
        return sum(slot.record.reserved_bytes for slot in others)

    def _out_of_memory(
        self, size_bytes: int, purpose: str, free_bytes: int, advice: str
    ) -> DeviceMemoryError:
        problem = (
            f"{self.id} is out of DDR: {format_size(size_bytes)} needed for {purpose}, "
            f"{format_size(free_bytes)} of {format_size(self.spec.ddr_bytes)} free"
        )
        if size_bytes > self.spec.ddr_bytes:
            return DeviceMemoryError(f"{problem}; use a smaller model or batch")
        return DeviceFullError(f"{problem}; {advice}")

    def _release(self, reservation: Reservation) -> None:
        self._released.append(reservation)
        self._publish_releases()

    def _publish_releases(self) -> None:
        # The garbage collector may call this on a thread that has the lock. So it only tries the
        # lock, and the lock's owner calls this again after releasing it.
        while self._released and not self._inherited and self._lock.acquire(blocking=False):
            try:
                self._publish()
            finally:
                self._lock.release()

    def _publish(self) -> None:
        """Apply the pending releases and write the slot. The caller holds the lock."""
        while self._released:
            self._reserved_bytes -= self._sizes.pop(self._released.popleft(), 0)
        try:  # noqa: SIM105 (every launch would pay for `suppress`)
            self._slot.write(
                SlotRecord(
                    self._process, self._reserved_bytes, self._load, self._counters, self._spare
                )
            )
        except OSError:
            pass  # A full disk must not fail an inference. The next write has the same totals.


class _HeldClusters:
    """The clusters that this process holds, by folder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: dict[Path, HeldCluster] = {}
        self._all: list[HeldCluster] = []
        os.register_at_fork(
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=self._leave_to_parent,
        )

    def hold(self, cluster: Cluster, is_embedded: bool) -> HeldCluster:
        folder = cluster.folder.resolve()
        with self._lock:
            held = self._current.get(folder)
            if held is not None and held.spec == cluster.spec:
                held._reattach()
            elif held is None or held._slot.is_deleted():
                if is_embedded:  # A forked child may find it deleted.
                    create_embedded_card(cluster.state_dir)
                held = self._current[folder] = HeldCluster(cluster, is_embedded)
                self._all.append(held)
            return held

    def _leave_to_parent(self) -> None:
        """Close a forked child's copies of the locks, which would outlive the parent."""
        for held in self._all:
            held._inherited = True
            held._slot.close()
        self._current, self._all = {}, []
        self._lock.release()


def _program_name() -> str:
    """The script's name, without its arguments: they may hold secrets, and others can read it."""
    script = sys.argv[0] if sys.argv else ""
    return Path(sys.executable if script in ("", "-", "-c", "-m") else script).name


_held = _HeldClusters()
