"""The process's one pool of worker threads, which run native kernels beside the caller.

Concurrent launches get equal shares of the cores. A launch that arrives takes helpers from those
that have more, and a long one gets its helpers back afterwards.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from npu.cgroups import usable_cores
from npu.emulator.jit.dispatcher import DISMISSED, HELPER, LEADER, Role
from npu.emulator.jit.executor import Work
from npu.runtime.device.background import Workers

# A phase has at most this many instruction lists to give to threads.
_MAX_THREADS = 10


class _Launch:
    __slots__ = ("helpers", "may_grow", "threads", "work")

    def __init__(self, threads: int, work: Work) -> None:
        self.threads, self.work, self.may_grow = threads, work, True
        self.helpers: list[Role] = []

    def demand(self) -> int:
        return self.threads if self.may_grow else len(self.helpers) + 1


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._launches: dict[_Launch, None] = {}
        self._workers = Workers("npu-worker")
        self._callers = 0

    @contextmanager
    def keeping_a_core(self) -> Iterator[None]:
        """For a thread that computes between its launches. No helper takes its core meanwhile."""
        self._count_caller(1)
        try:
            yield
        finally:
            self._count_caller(-1)

    def _count_caller(self, change: int) -> None:
        with self._lock:
            self._callers += change
            if self._launches:
                self._share_cores()

    def start(self, threads: int) -> None:
        """Start the workers for a launch on this many threads, which then need not wait for it."""
        with self._lock:
            self._workers.start(min(threads, _MAX_THREADS) - 1)

    def run(self, threads: int, is_long: bool, work: Work) -> None:
        """Call `work` here as the leader, and on up to `threads - 1` workers at a time."""
        launch = _Launch(min(threads, _MAX_THREADS), work)
        try:
            with self._lock:
                self._launches[launch] = None
                if threads > 1 or len(self._launches) > 1:
                    self._share_cores()
                launch.may_grow = is_long  # Waking a helper again would cost a short one more.
        finally:
            try:
                work(LEADER)  # Even after Ctrl-C: helpers may have started, and must be joined.
            finally:
                with self._lock:
                    self._launches.pop(launch, None)
                    if self._launches:
                        self._share_cores()

    def _share_cores(self) -> None:
        """Max-min fairness. Every launch has at least its leader."""
        launches = sorted(self._launches, key=_Launch.demand)
        cores = max(usable_cores(), *(each.threads for each in launches))
        cores -= max(self._callers - len(launches), 0)
        for number, launch in enumerate(launches):
            share = max(1, min(launch.demand(), -(-cores // (len(launches) - number))))
            while len(launch.helpers) >= share:
                launch.helpers.pop().value = DISMISSED
            while len(launch.helpers) + 1 < share:
                launch.helpers.append(role := Role(HELPER))
                self._workers.start(sum(len(each.helpers) for each in launches))
                self._workers.tasks.put(partial(launch.work, role))
            cores -= len(launch.helpers) + 1


_pool = _Pool()
run_on_threads, start_threads, keeping_a_core = _pool.run, _pool.start, _pool.keeping_a_core
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
