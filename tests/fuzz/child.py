"""A process for cases that may crash, hang or eat memory. Any of those fails the test."""

import faulthandler
import multiprocessing
import resource
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from npu.hardware.spec import MIB, STCP920

# Whatever fits this card is quick, so a long run or much memory is a fault.
SMALL_CARD = replace(STCP920, ddr_bytes=16 * MIB)
_HANG_S = 60
_MORE_MEMORY_BYTES = 2 << 30


@contextmanager
def child_process():
    """Gives `call(function, *arguments)`. If the process dies, that raises BrokenProcessPool."""
    pools = []

    def call(function, *arguments):
        if not pools or pools[-1]._broken:
            pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _confine))
        return pools[-1].submit(_watched, function, *arguments).result()

    try:
        yield call
    finally:
        for pool in pools:
            pool.shutdown()


def _confine():
    import npu.runtime.session  # noqa: F401  Libraries map more on a host with more cores.

    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + _MORE_MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    warnings.simplefilter("error")


def _watched(function, *arguments):
    faulthandler.dump_traceback_later(_HANG_S, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
