"""The status word: why a program stopped before its end."""

import ctypes
from dataclasses import dataclass
from enum import IntEnum


class Status(IntEnum):
    OK = 0
    OVERFLOW = 1  # A store made a finite value infinite in FP16.
    BAD_INDEX = 2
    CANCELLED = 3
    CARD_FAULT = 4


_BY_VALUE = {status.value: status for status in Status}  # Far quicker than calling the enum.


class StatusWord:
    """One launch's status, in memory that native code reads before every instruction."""

    def __init__(self) -> None:
        self.cell = ctypes.c_int64()

    @property
    def status(self) -> Status:
        return _BY_VALUE[self.cell.value]

    def stop(self, reason: Status) -> None:
        """Stop the launch, from any thread, once the instructions in flight have ended."""
        self.cell.value = reason

    def cancel(self) -> None:
        self.stop(Status.CANCELLED)


@dataclass(frozen=True)
class LaunchResult:
    """How a launch ended. If an instruction stopped it, `origin` is that instruction's."""

    status: Status = Status.OK
    origin: str = ""
    index: int = 0  # With BAD_INDEX: the index, and those that would have been good.
    allowed: range = range(0)
    clipped: int = 0  # With OK: how many elements `saturate` found out of range.
