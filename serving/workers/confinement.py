"""What a decoding process runs: a decoder, under the kernel's limit on its memory."""

import re
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu.errors import InputError
from npu.hardware.spec import MIB

# What a decoder may allocate beyond what it has reserved, as for headers and tables.
SPARE_BYTES = 32 * MIB
# And copies of the file, as when a library keeps its own.
FILE_COPIES = 2


def decode_confined(
    ask: Callable[..., None], decoder: Callable[..., Any], data: memoryview, *arguments: Any
) -> Any:
    file = bytes(data)
    found = re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    base_bytes = int(found[1]) * 1024 + FILE_COPIES * len(file) + SPARE_BYTES
    unconfined = resource.getrlimit(resource.RLIMIT_DATA)

    def confine(size_bytes: int) -> None:
        most = unconfined[1]
        is_lower = most == resource.RLIM_INFINITY or size_bytes < most
        resource.setrlimit(resource.RLIMIT_DATA, (size_bytes if is_lower else most, most))

    def reserve(result_bytes: int, working_bytes: int) -> None:
        ask(result_bytes, working_bytes)
        confine(base_bytes + result_bytes + working_bytes)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    confine(base_bytes)
    try:
        return decoder(file, reserve, *arguments)
    except MemoryError:
        raise InputError("the file needs more memory to decode than its header implies") from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, unconfined)
