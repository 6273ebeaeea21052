"""Modelled card time, as each thread sees it.

A thread's clock moves on by the card work that the thread does, and catches up with any other
clock that it waits for. So work that overlaps on two streams counts once, whatever the host did.
"""

import os
import threading
from weakref import WeakKeyDictionary

from npu.hardware.access.holder import HeldCluster
from npu.hardware.spec import CardSpec

# When each cluster ends the last program that a stream gave it. Written in the cluster's turn.
_free_ns: WeakKeyDictionary[HeldCluster, float] = WeakKeyDictionary()


class _CardClock(threading.local):
    now_ns = 0.0
    is_a_stream = False

    def advance(self, cycles: float, spec: CardSpec) -> None:
        self.now_ns += cycles * 1000 / spec.frequency_mhz

    def run_program(self, cycles: float, cluster: HeldCluster) -> None:
        """A cluster runs one at a time, so streams that share it wait for each other."""
        if self.is_a_stream:
            self.catch_up(_free_ns.get(cluster, 0.0))
            self.advance(cycles, cluster.spec)
            _free_ns[cluster] = self.now_ns
        else:
            self.advance(cycles, cluster.spec)

    def catch_up(self, time_ns: float) -> None:
        self.now_ns = max(self.now_ns, time_ns)

    def witness(self, time_ns: float) -> None:
        """This thread has seen a stream reach that time."""
        self.catch_up(time_ns)
        if not self.is_a_stream:
            _Host.seen_ns = max(_Host.seen_ns, time_ns)

    def earliest_start_ns(self) -> float:
        """For work that this thread gives a stream: after all that any thread has seen end."""
        return self.now_ns if self.is_a_stream else max(self.now_ns, _Host.seen_ns)


class _Host:
    seen_ns = 0.0


card_clock = _CardClock()
os.register_at_fork(after_in_child=lambda: setattr(card_clock, "is_a_stream", False))
