"""What the kernel says of a process."""

import os
from pathlib import Path
from typing import NamedTuple

_PAGE_BYTES, _TICKS_PER_S = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")


class ProcessStatus(NamedTuple):
    """`private_bytes` leaves out the pages of mapped files, which the kernel can reclaim."""

    has_ended: bool = True
    is_stopped: bool = False
    cpu_s: float = 0.0
    private_bytes: int = 0


def process_status(pid: int) -> ProcessStatus:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except (FileNotFoundError, ProcessLookupError):
        return ProcessStatus()
    cpu_s = (int(fields[10]) + int(fields[11])) / _TICKS_PER_S
    return ProcessStatus(state in b"ZX", state == b"T", cpu_s, (resident - shared) * _PAGE_BYTES)
