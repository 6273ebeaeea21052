"""Modelled card time, as a logical clock for each thread.

A thread's clock advances by the card work that the thread does, and catches up with any other clock
that it waits for. So work that overlaps on two streams counts once, whatever the host did.
"""

import os
import threading
from weakref import WeakKeyDictionary

from npu.hardware.access.holder import HeldCluster
from npu.hardware.spec import CardSpec

# When each cluster ends the last program that a stream gave it. Written under its lease.
_free_ns: WeakKeyDictionary[HeldCluster, float] = WeakKeyDictionary()


class _CardClock(threading.local):
    now_ns = 0.0
    is_a_stream = False
    _seen_by_host_ns = 0.0  # Set only on the class, so all threads share it.

    def advance(self, cycles: float, spec: CardSpec) -> None:
        self.now_ns += cycles * 1000 / spec.frequency_mhz

    def run_program(self, cycles: float, cluster: HeldCluster) -> None:
        """A cluster runs one program at a time, so streams that share it wait for each other."""
        if self.is_a_stream:
            self.catch_up(_free_ns.get(cluster, 0.0))
            self.advance(cycles, cluster.spec)
            _free_ns[cluster] = self.now_ns
        else:
            self.advance(cycles, cluster.spec)

    def catch_up(self, time_ns: float) -> None:
        self.now_ns = max(self.now_ns, time_ns)

    def observe(self, time_ns: float) -> None:
        """Record that this thread has seen a stream reach this time."""
        self.catch_up(time_ns)
        if not self.is_a_stream:
            _CardClock._seen_by_host_ns = max(_CardClock._seen_by_host_ns, time_ns)

    def earliest_start_ns(self) -> float:
        """Work that this thread enqueues starts after all that any host thread has seen end."""
        return self.now_ns if self.is_a_stream else max(self.now_ns, self._seen_by_host_ns)


card_clock = _CardClock()
os.register_at_fork(after_in_child=lambda: setattr(card_clock, "is_a_stream", False))
