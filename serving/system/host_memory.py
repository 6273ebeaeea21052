"""The daemon's memory budget: its limit, less what the process holds that nobody has reserved."""

import asyncio
import os

from npu.hardware.spec import format_size
from npu.memory_budget import MemoryBudget
from serving.system.processes import process_status

# Left free for what grows between two measurements, and for the kernel's socket buffers.
_SLACK = 1 / 16
# The allocator keeps freed memory and uses it again, so the process's size cannot take it all.
_LEAST_SHARE = 1 / 4
_MEASURE_INTERVAL_S = 1


class HostMemory:
    """`budget` is for all the daemon's large allocations, and `for_workers` is a part of it."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        advice = f"the daemon may use {format_size(limit_bytes)} in all, so raise its memory limit"
        self.budget = MemoryBudget(advice=advice)
        self.for_workers = MemoryBudget(parent=self.budget)
        self._least_overhead_bytes = process_status(os.getpid()).private_bytes
        self._measure()

    async def measure_periodically(self) -> None:
        """Programs, native code and libraries' buffers have no reservation."""
        while True:
            await asyncio.sleep(_MEASURE_INTERVAL_S)
            self._measure()

    def _measure(self) -> None:
        reserved_bytes = self.budget.used_bytes - self.for_workers.used_bytes
        unreserved_bytes = process_status(os.getpid()).private_bytes - reserved_bytes
        overhead_bytes = max(unreserved_bytes, self._least_overhead_bytes)
        left_bytes = self._limit_bytes * (1 - _SLACK) - overhead_bytes
        self.budget.limit_bytes = max(left_bytes, self._limit_bytes * _LEAST_SHARE)
