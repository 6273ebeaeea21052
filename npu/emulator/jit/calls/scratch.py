"""Allocates scratch: the memory that each host thread has for the temporaries of its calls."""

from typing import Protocol

from npu.emulator.jit.calls.call import Location
from npu.emulator.jit.dispatcher import SCRATCH
from npu.isa.memory import aligned


class PrivateMemory(Protocol):
    def private(self, size_bytes: int) -> Location: ...


class Scratch:
    """A bump allocator. Shared blocks last for a phase, and private ones for one instruction."""

    # Less than a core's second-level cache, so that what one list made is still there for the next.
    SHARED_BYTES = 800_000
    _FLAGS = 62  # A word's bits, less its sign and `PRIVATE_FLAG`.
    PRIVATE_FLAG = 1  # It says that what one instruction made for itself is there.

    def __init__(self) -> None:
        self.size_bytes = 0
        self.start_phase()

    def start_phase(self) -> None:
        self._shared: dict[object, tuple[Location, int]] = {}
        self._shared_end = 0
        self.start_instruction()

    def start_instruction(self) -> None:
        self._end = aligned(self.SHARED_BYTES)

    def private(self, size_bytes: int) -> Location:
        start, self._end = self._end, self._end + aligned(size_bytes)
        self.size_bytes = max(self.size_bytes, self._end)
        return SCRATCH, start

    def shared(self, content: object, size_bytes: int) -> tuple[Location, int] | None:
        """A block for the phase, and the flag that says it is filled. None if there is no room."""
        start, end = self._shared_end, self._shared_end + aligned(size_bytes)
        has_room = end <= self.SHARED_BYTES and len(self._shared) < self._FLAGS
        if content not in self._shared and has_room:
            self._shared[content] = (SCRATCH, start), 2 << len(self._shared)
            self._shared_end, self.size_bytes = end, max(self.size_bytes, end)
        return self._shared.get(content)
