"""What glibc's allocator does with freed memory. Other C libraries have no such functions."""

import ctypes
import gc
from contextlib import suppress

from npu.hardware.spec import MIB


def keep_freed_memory() -> None:
    """glibc would give a request's buffers back to the kernel, and fault them in for the next."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):
        set_option = ctypes.CDLL(None).mallopt
        set_option(mmap_threshold, 8 * MIB)
        set_option(trim_threshold, 64 * MIB)


def release_unloaded_memory() -> None:
    """Give the kernel what the memory budget counts as free, once a model has been unloaded.

    Cycles in its engines hold its weights, and its small objects leave holes in each heap.
    """
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
