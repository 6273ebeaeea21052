"""Clears a holders' folder of all but its held slots, and does no harm to their holders.

A pod may have put anything there, and may change it at any moment. So every step goes through an
open folder, follows no link, and is bounded. Without the capabilities that the chart gives
it, the plugin can unlink any user's file from its own folder, but cannot empty another user's.
"""

import errno
import fcntl
import logging
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from npu.errors import DeviceError, NpuError
from npu.hardware.state.node import HOLDERS_MODE, Cluster
from npu.hardware.state.slots import (
    MAX_SLOTS,
    SLOT_NAMES,
    Slot,
    SlotRecord,
    exclusive,
    read_record,
    try_lock,
)
from npu.hardware.state.statefile import open_regular_file
from npu.hardware.state.usage import add_to_totals

logger = logging.getLogger(__name__)

MAX_REMOVALS = 10_000  # In one sweep, which then takes some tens of milliseconds.
MAX_SLOT_BYTES = 4096  # A slot takes a page anyway, and a later release's may be longer than ours.

_LOCK_TIMEOUT_S = 0.05
_SLOT_NAMES = frozenset(SLOT_NAMES)
# Those that a container can set. The others are labels, such as SELinux's.
_ATTRIBUTES = ("user.", "system.posix_acl_", "security.capability")


@dataclass
class Findings:
    """`leftovers` says why something could not be removed, `obstacle` why no process could join."""

    leftovers: str | None = None
    obstacle: str | None = None
    is_held: bool = False


def sweep(npc_cluster: Cluster) -> Findings:
    """Free slots are removed too, once their counters are in the totals."""
    findings = Findings()
    with _noting_leftovers(findings):
        _restore_mode(npc_cluster.holders_folder)
    with _noting_leftovers(findings), _opened(npc_cluster.holders_folder) as folder:
        with _noting_leftovers(findings):
            _restore_attributes(folder)
        # First, since a second link to a slot would make it pass for something else.
        entries = _entries(folder, MAX_SLOTS + MAX_REMOVALS)
        slots = {name for name, is_file in entries if is_file and name in _SLOT_NAMES}
        with _noting_leftovers(findings):
            _remove_all(folder, (name for name, _ in entries if name not in slots))
        if len(entries) >= MAX_REMOVALS:
            slots = set(_SLOT_NAMES)  # The listing may have missed some.
        _sweep_slots(npc_cluster, folder, slots, findings)
        space = os.fstatvfs(folder)
        if space.f_files and not space.f_favail:
            findings.obstacle = "its file system has no room for another file"
    return findings


def remove_folder(path: Path) -> bool:
    """Remove as much as one sweep may, and return whether it has all gone."""
    with suppress(OSError):
        _restore_mode(path)
    with suppress(OSError), _opened(path) as folder:
        _remove_all(folder, (name for name, _ in _entries(folder, MAX_REMOVALS)))
    with suppress(OSError):
        path.rmdir()
    return not os.path.lexists(path)


def _sweep_slots(npc_cluster: Cluster, folder: int, names: set[str], findings: Findings) -> None:
    path = npc_cluster.holders_folder
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusive(path, _LOCK_TIMEOUT_S))
        except DeviceError:
            findings.obstacle, findings.is_held = "a process keeps it locked", True
        free, held = [], 0
        for name in names:
            try:
                record = _cut_and_read_if_free(path / name)
            except FileNotFoundError:
                continue
            except OSError:  # No holder could open it either.
                record = SlotRecord()
            if record is None:
                held += 1
            else:
                free.append(Slot(name, False, record))
        # Without the lock, a slot that looks free or private may be one that is being taken.
        if free and not findings.obstacle:
            _retire(npc_cluster, folder, free)
        findings.is_held |= held > 0
        if held == MAX_SLOTS:
            findings.obstacle = f"all its {MAX_SLOTS} slots are held"


def _cut_and_read_if_free(path: Path) -> SlotRecord | None:
    with open_regular_file(path, os.O_RDWR) as descriptor:
        status = os.fstat(descriptor)
        # `fallocate` can take blocks beyond the end, which any truncation gives back.
        if status.st_size > MAX_SLOT_BYTES or status.st_blocks * 512 > status.st_blksize:
            os.ftruncate(descriptor, min(status.st_size, MAX_SLOT_BYTES))
        if try_lock(descriptor, fcntl.LOCK_SH):
            return read_record(descriptor) or SlotRecord()
        with suppress(OSError):  # They go with the slot at the latest.
            _remove_attributes(descriptor)
        return None


def _retire(npc_cluster: Cluster, folder: int, slots: list[Slot]) -> None:
    """Only a new file is sure to have nothing of the last holder: no name, owner or attribute."""
    unsaved = []
    try:
        add_to_totals(npc_cluster, slots)
    except NpuError as error:
        logger.debug("%s; the counters stay in their slots", error)
        unsaved = [slot for slot in slots if any(slot.record.counters)]
    _remove_all(folder, (slot.name for slot in slots))
    for slot in unsaved:
        path, flags = npc_cluster.holders_folder / slot.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with suppress(OSError), open_regular_file(path, flags) as descriptor:
            os.fchmod(descriptor, 0o666)
            os.write(descriptor, SlotRecord(counters=slot.record.counters).pack())


def _remove_all(folder: int, names: Iterable[str]) -> None:
    """Remove what can be removed, and then raise OSError if anything is left.

    A nested folder is moved up before it is emptied, so any depth takes two descriptors.
    """
    pending, budget, failure = deque(names), MAX_REMOVALS, None
    while pending and budget > 0:
        name, budget = pending.popleft(), budget - 1
        try:
            if _remove(folder, name):
                continue
            _restore_mode(name, folder)
            with _opened(name, folder) as inner:
                for child, _ in _entries(inner, budget):
                    budget -= 1
                    if not _remove(inner, child):
                        pending.append(os.urandom(8).hex())
                        _restore_mode(child, inner)
                        os.rename(child, pending[-1], src_dir_fd=inner, dst_dir_fd=folder)
            os.rmdir(name, dir_fd=folder)
        except OSError as error:
            failure = error
    if budget <= 0:
        raise OSError(errno.E2BIG, "Too many files")
    if failure:
        raise failure


def _remove(folder: int, name: str) -> bool:
    """False for a folder that is not empty."""
    try:
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise
        return error.errno == errno.ENOENT
    return True


def _restore_mode(name: Path | str, parent: int | None = None) -> None:
    """Open a folder to all, if it is ours. A root container's are."""
    with _opened(name, parent, os.O_PATH) as handle:
        status = os.fstat(handle)
        if status.st_uid == os.geteuid() and stat.S_IMODE(status.st_mode) != HOLDERS_MODE:
            # `fchmod` takes no such handle, and a folder of mode 000 gives no other.
            Path(f"/proc/self/fd/{handle}").chmod(HOLDERS_MODE)


def _restore_attributes(folder: int) -> None:
    status = os.fstat(folder)
    if status.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "The folder has another owner")
    _remove_attributes(folder)


def _remove_attributes(descriptor: int) -> None:
    try:
        for name in os.listxattr(descriptor):
            if name.startswith(_ATTRIBUTES):
                os.removexattr(descriptor, name)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise


def _entries(folder: int, limit: int) -> list[tuple[str, bool]]:
    """Names, and whether each is a regular file."""
    with os.scandir(folder) as entries:
        return [(x.name, x.is_file(follow_symlinks=False)) for x in islice(entries, limit)]


@contextmanager
def _opened(name: Path | str, parent: int | None = None, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _noting_leftovers(findings: Findings) -> Iterator[None]:
    """The reason never has a file's name, which is the pod's text and would reach Events."""
    try:
        yield
    except OSError as error:
        findings.leftovers = findings.leftovers or error.strerror
