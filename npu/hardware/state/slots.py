"""The slots of an NPC cluster: one small file for each process that holds it.

A holder locks a free slot with `flock` for as long as it lives. Linux drops the lock however the
holder dies, which releases the DDR that the slot reserves. The next holder reuses the slot and
continues its counters, so no files accumulate. A node's plugin removes free slots, and their
next holders continue from the totals.
"""

import fcntl
import math
import operator
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from npu.cancellation import check_cancelled
from npu.errors import DeviceError
from npu.hardware.state.statefile import FORMAT_VERSION, MAX_COUNT, open_regular_file

MAX_SLOTS = 256
LOCK_TIMEOUT_S = 10.0
LOAD_TIME_CONSTANT_NS = 1_000_000_000
ENGINES = ("mme", "vme", "mte", "dma_in", "dma_out")
# How the power above idle divides when everything is busy. Assumed: the vendor gives only the sum.
POWER_SHARES = {"mme": 0.5, "vme": 0.125, "mte": 0.125, "ddr": 0.25}

SLOT_NAMES = tuple(f"slot-{number}" for number in range(MAX_SLOTS))
_MAGIC = b"STCH"
_HEADING = struct.Struct("<4sI")  # The magic and the version, in every release.
_LAYOUT = struct.Struct("<4sII64s64sQdQ14Q224sd")
_CHECKSUM_BYTES = 4
_RECORD_BYTES = _LAYOUT.size + _CHECKSUM_BYTES
_READ_ATTEMPTS = 5
_RETRY_S = 0.001


class Counters(NamedTuple):
    """Work done. `busy_ns` is measured host time, and cycles are the timing model's.

    The rest is counted from the instructions, and from the copies between tensors.
    """

    busy_ns: int = 0
    instructions: int = 0
    macs: int = 0  # By the MME.
    ddr_bytes: int = 0  # Moved by sysDMA.
    mte_bytes: int = 0
    vme_operations: int = 0
    cycles: int = 0
    extrapolated_cycles: int = 0  # Those of `cycles` that are of programs in FP32.
    mme_cycles: int = 0  # This and the next two are means over the NPCs.
    vme_cycles: int = 0
    mte_cycles: int = 0
    dma_in_cycles: int = 0
    dma_out_cycles: int = 0
    peer_bytes: int = 0  # Sent to other clusters.

    @property
    def engine_cycles(self) -> dict[str, int]:
        """The busy cycles of each of `ENGINES`."""
        return {engine: getattr(self, f"{engine}_cycles") for engine in ENGINES}

    @property
    def activity(self) -> float:
        """The share of a cluster's power above idle that this work draws, from 0 to 1."""
        if not self.cycles:
            return 0.0
        drawn = (
            POWER_SHARES["mme"] * self.mme_cycles
            + POWER_SHARES["vme"] * self.vme_cycles
            + POWER_SHARES["mte"] * self.mte_cycles
            + POWER_SHARES["ddr"] * min(self.dma_in_cycles + self.dma_out_cycles, self.cycles)
        )
        return min(drawn / self.cycles, 1.0)

    def plus(self, amounts: Iterable[int]) -> "Counters":
        sums = Counters._make(map(operator.add, self, amounts))
        if max(sums) > MAX_COUNT:
            return Counters._make(min(count, MAX_COUNT) for count in sums)
        return sums

    def at_least(self, floor: "Counters") -> "Counters":
        return Counters._make(map(max, self, floor))


class LoadAverage(NamedTuple):
    """The fraction of recent host time spent busy: an exponential moving average at a Unix time.

    `activity` is the same average, with each launch's time weighted by `Counters.activity`.
    """

    share: float = 0.0
    time_ns: int = 0
    activity: float = 0.0

    def at(self, now_ns: int) -> "LoadAverage":
        left = self._decay_at(now_ns)
        return LoadAverage(self.share * left, now_ns, self.activity * left)

    def after_launch(self, work: Counters, now_ns: int) -> "LoadAverage":
        left, added = self._decay_at(now_ns), -math.expm1(-work.busy_ns / LOAD_TIME_CONSTANT_NS)
        share, activity = self.share * left + added, self.activity * left + added * work.activity
        if share > 1.0:  # A clock that steps can make the sum pass one.
            share, activity = 1.0, activity / share
        return LoadAverage(share, now_ns, min(activity, 1.0))

    def _decay_at(self, now_ns: int) -> float:
        return math.exp(-abs(now_ns - self.time_ns) / LOAD_TIME_CONSTANT_NS)


class Process(NamedTuple):
    """How a holder describes itself: for display, never to decide whether it is alive."""

    pid: int = 0
    host: str = ""
    program: str = ""


class SlotRecord(NamedTuple):
    """The contents of a slot. These types are tuples because every launch builds new ones."""

    process: Process = Process()
    reserved_bytes: int = 0
    load: LoadAverage = LoadAverage()
    counters: Counters = Counters()
    # Reserved for the counters of later releases. Every holder preserves it.
    spare: bytes = b""

    def pack(self) -> bytes:
        process, reserved_bytes, (share, time_ns, activity), counters, spare = self
        body = _LAYOUT.pack(
            *_heading(process), reserved_bytes, share, time_ns, *counters, spare, activity
        )
        return body + _checksum(body)

    @classmethod
    def unpack(cls, data: bytes) -> "SlotRecord | None":
        """The record in `data`, or None if it is anything else."""
        body, checksum = data[: _LAYOUT.size], data[_LAYOUT.size :]
        if checksum != _checksum(body):
            return None
        magic, version, pid, host, program, reserved_bytes, *rest = _LAYOUT.unpack(body)
        share, time_ns, *counters, spare, activity = rest
        if (magic, version) != (_MAGIC, FORMAT_VERSION):
            return None
        if not (0 <= share <= 1 and 0 <= activity <= 1):
            return None
        process = Process(pid, _text(host), _text(program))
        load = LoadAverage(share, time_ns, activity)
        return cls(process, reserved_bytes, load, Counters(*counters), spare)


@dataclass(frozen=True)
class Slot:
    """A slot as a reader finds it. A corrupt one reads as an empty record."""

    name: str
    held: bool
    record: SlotRecord


class OwnSlot:
    """A slot that this process has locked."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self._descriptor = descriptor

    def read(self) -> SlotRecord:
        return read_record(self._descriptor) or SlotRecord()

    def write(self, record: SlotRecord) -> None:
        os.pwrite(self._descriptor, record.pack(), 0)

    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def move_to(self, other: "OwnSlot") -> None:
        """Take over another slot. The descriptor stays valid for threads that are using it."""
        os.dup2(other._descriptor, self._descriptor, inheritable=False)
        self.name = other.name
        other.close()

    def close(self) -> None:
        os.close(self._descriptor)


def read_slots(folder: Path) -> list[Slot]:
    """Every slot that can be read. It never blocks on a holder's lock."""
    with _reporting_failure(folder), os.scandir(folder) as entries:
        names = {entry.name for entry in islice(entries, 4 * MAX_SLOTS)}
    slots: dict[str, Slot] = {}
    unsure = list(filter(names.__contains__, SLOT_NAMES))
    # A read that overlaps the holder's write can be torn. All such slots are retried together, or
    # one holder's many corrupt slots would delay the readers of other cards.
    for attempt in range(_READ_ATTEMPTS):
        if attempt and unsure:
            time.sleep(_RETRY_S)
        pending, unsure = unsure, []
        for name in pending:
            with suppress(OSError), open_regular_file(folder / name) as descriptor:
                held = not try_lock(descriptor, fcntl.LOCK_SH)
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                record = read_record(descriptor)
                slots[name] = Slot(name, held, record or SlotRecord())
                if held and not record:
                    unsure.append(name)
    return list(slots.values())


def claim_slot(folder: Path) -> OwnSlot:
    """Lock the first free slot. Call it inside `exclusive`."""
    reason = f"all {MAX_SLOTS} slots are held; end some of the processes that `stc smi` lists"
    for name in SLOT_NAMES:
        try:
            with open_regular_file(folder / name, os.O_RDWR | os.O_CREAT) as descriptor:
                if _is_newer(descriptor):
                    reason = f"{name} is in a newer version of the state format; upgrade stream-npu"
                elif try_lock(descriptor, fcntl.LOCK_EX):
                    # The next holder may be another user. Only the file's owner can, or needs to.
                    with suppress(PermissionError):
                        os.fchmod(descriptor, 0o666)
                    os.ftruncate(descriptor, _RECORD_BYTES)
                    return OwnSlot(name, os.dup(descriptor))
        except OSError as error:
            reason = str(error.strerror)
    raise DeviceError(f"cannot take a slot in {folder}: {reason}")


@contextmanager
def exclusive(folder: Path, timeout_s: float | None = None) -> Iterator[None]:
    """Keep other threads and processes from claiming a slot or reserving memory."""
    timeout_s = timeout_s or LOCK_TIMEOUT_S
    with _reporting_failure(folder):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            deadline = time.monotonic() + timeout_s
            while not try_lock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise DeviceError(
                        f"another process has kept {folder} locked for {timeout_s:g} s; "
                        "resume or end it"
                    )
                check_cancelled()
                time.sleep(_RETRY_S)
            yield
        finally:
            # Closing is not enough: a child forked meanwhile shares the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextmanager
def _reporting_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeviceError(f"cannot use {folder}: {error.strerror}") from error


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_record(descriptor: int) -> SlotRecord | None:
    return SlotRecord.unpack(os.pread(descriptor, _RECORD_BYTES, 0))


def _is_newer(descriptor: int) -> bool:
    heading = os.pread(descriptor, _HEADING.size, 0).ljust(_HEADING.size, b"\0")
    magic, version = _HEADING.unpack(heading)
    return bool(magic == _MAGIC and version > FORMAT_VERSION)


@lru_cache(maxsize=1)
def _heading(process: Process) -> tuple[bytes, int, int, bytes, bytes]:
    pid, host, program = process
    return _MAGIC, FORMAT_VERSION, pid, os.fsencode(host), os.fsencode(program)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")
