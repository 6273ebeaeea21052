"""The one folder of an NPC cluster that pods can write: where it is, and keeping it fit for use.

Polling cannot limit what a pod writes there, so the chart puts it in memory, where the pod's own
memory limit does. A folder that a sweep cannot clear is set aside and replaced. A running pod's
mount would not follow, so it is moved or replaced only while no pod has the NPC cluster.
"""

import logging
import math
import os
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

from deviceplugin.inventory.sweep import Findings, remove_folder, sweep
from npu.errors import DeviceError, NpuError
from npu.hardware.ids import ClusterId
from npu.hardware.spec import STCP920
from npu.hardware.state.node import (
    HOLDERS_FOLDER,
    HOLDERS_MODE,
    Cluster,
    cluster_folder,
    holders_link,
    read_cluster,
)
from npu.hardware.state.slots import LOCK_TIMEOUT_S
from npu.hardware.state.usage import keep_totals

logger = logging.getLogger(__name__)

# Each keeps what one pod could write, until an administrator removes it or the node reboots.
MAX_DISCARDED = 3
# A list of the node's pods may be this much older than a device that was just handed over.
LISTING_LAG_S = 30.0


def prepare_holders_dir(holders_dir: Path) -> None:
    """Raises NpuError unless it is ours alone: in /dev/shm, any user may have got there first."""
    try:
        holders_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
        status = holders_dir.lstat()
    except OSError as error:
        raise NpuError(f"--holders-dir: cannot make {holders_dir}: {error.strerror}") from error
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise NpuError(
            f"--holders-dir: {holders_dir} is a link, or another user can write it; "
            "remove it, or name a folder that does not exist yet"
        )


class HoldersFolder:
    """Thread-safe. While there is a `problem`, no new pod may get the NPC cluster."""

    def __init__(
        self, state_dir: Path, npc_cluster_id: ClusterId, holders_dir: Path | None, is_shared: bool
    ) -> None:
        self.problem: str | None = None
        self._state_dir, self._id, self._is_shared = state_dir, npc_cluster_id, is_shared
        self._folder = cluster_folder(state_dir, npc_cluster_id)
        self._inner = self._folder / HOLDERS_FOLDER
        self._link = holders_link(self._folder)
        self._wanted = holders_dir / self._folder.name if holders_dir else self._inner
        self._lock = threading.Lock()
        self._findings = Findings()
        self._handed_over_s = -math.inf
        self._obstructed_since_s = math.inf
        with suppress(OSError):
            # Only an older plugin, after a rollback, can have given the inner folder to pods.
            if self._link.is_symlink() and any(self._inner.iterdir()):
                self._link.unlink()
        self._npc_cluster = self._locate()
        self._discarded = {
            path
            for folder in (self._inner, self._wanted)
            for path in self._bin_of(folder).glob(self._discarded_name("*"))
        }

    @property
    def path(self) -> Path:
        return self._npc_cluster.holders_folder

    @property
    def waits_for_pods(self) -> bool:
        """Whether it is to be replaced once no pod has it."""
        return bool(self._findings.leftovers) or self.path != self._wanted

    def maintain(self, may_be_allocated: bool) -> None:
        with self._lock:
            self._discarded = {each for each in self._discarded if not remove_folder(each)}
            is_recent = time.monotonic() < self._handed_over_s + LISTING_LAG_S
            self._clean(has_no_pod=not may_be_allocated and not is_recent)

    def hand_over(self) -> None:
        """Clean it for a new pod. Raises DeviceError if that pod would find another's files."""
        with self._lock:
            self._clean(has_no_pod=not self._is_shared)
            if self._findings.leftovers:
                raise DeviceError(self.problem or self._leftovers())
            self._handed_over_s = time.monotonic()

    def keep_totals(self) -> None:
        # The slots still hold the counters, and the card reports a broken NPC cluster.
        with self._lock, suppress(NpuError):
            keep_totals(read_cluster(self._state_dir, self._id))

    def _clean(self, has_no_pod: bool) -> None:
        self._sweep()
        failure = None
        # A pod that was deleted by force may still hold a slot. That only postpones a move.
        can_move = self.path != self._wanted and not self._findings.is_held
        if has_no_pod and (can_move or self._findings.leftovers) and not self._is_stuck():
            try:
                self._replace()
            except OSError as error:
                failure = f"cannot replace {self.path} with a new {self._wanted}: {error.strerror}"
            self._sweep()
        self.problem = failure or self._problem()

    def _sweep(self) -> None:
        if self.path == self._wanted != self._inner and not os.path.lexists(self.path):
            with suppress(OSError):  # After a reboot. The sweep says if it is still missing.
                _make(self.path)
        self._findings = sweep(self._npc_cluster)
        since_s = min(self._obstructed_since_s, time.monotonic())
        self._obstructed_since_s = since_s if self._findings.obstacle else math.inf

    def _replace(self) -> None:
        old = self.path
        if self._findings.leftovers and os.path.lexists(old):
            discarded = self._bin_of(old) / self._discarded_name(os.urandom(4).hex())
            old.rename(discarded)
            if not remove_folder(discarded):
                logger.warning("%s; it is set aside as %s", self._leftovers(), discarded)
                self._discarded.add(discarded)
        elif old != self._inner:
            remove_folder(old)
        _make(self._inner)  # A container's mount needs it, wherever the slots are.
        _make(self._wanted)
        if old != self._wanted:
            self._link.unlink(missing_ok=True)
            try:
                if self._wanted != self._inner:
                    self._link.symlink_to(self._wanted)
            finally:
                self._npc_cluster = self._locate()

    def _is_stuck(self) -> bool:
        return bool(self._findings.leftovers) and len(self._discarded) >= MAX_DISCARDED

    def _problem(self) -> str | None:
        if self._is_stuck():
            pattern = self._bin_of(self.path) / self._discarded_name("*")
            return f"{self._leftovers()}, nor earlier ones; remove {pattern} on the node"
        # Any other device gets a new folder when it is next handed over.
        if self._findings.leftovers and self._is_shared:
            return f"{self._leftovers()}; it is replaced once the card's pods have ended"
        if time.monotonic() >= self._obstructed_since_s + LOCK_TIMEOUT_S:
            return f"no new process can use {self.path}: {self._findings.obstacle}"
        return None

    def _leftovers(self) -> str:
        return f"cannot clear {self.path} ({self._findings.leftovers})"

    def _locate(self) -> Cluster:
        """Not validated, since a pod can spoil the folder that it is for."""
        return Cluster(self._id, STCP920, self._folder)

    def _bin_of(self, folder: Path) -> Path:
        """Where a folder is set aside: on its file system, and in no pod's mounts."""
        return self._folder.parent if folder == self._inner else folder.parent

    def _discarded_name(self, suffix: str) -> str:
        return f"discarded-{int(self._id)}-{suffix}"


def _make(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(HOLDERS_MODE)
