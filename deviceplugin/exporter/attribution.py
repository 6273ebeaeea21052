"""The latest word on which containers have which NPC clusters.

A scrape never waits for the kubelet: it takes the latest answer, unless that has grown stale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from daemonkit.backoff import Backoff
from deviceplugin.inventory.allocations import Allocation
from deviceplugin.kubelet.podresources import PodResources
from deviceplugin.resources import resource_names

POLL_INTERVAL_S = 5.0
MAX_BACKOFF_S = 30.0
STALE_AFTER_S = 60.0


@dataclass(frozen=True)
class Attribution:
    """`age_s` is the time since the kubelet's last answer, and None before its first."""

    allocations: frozenset[Allocation]
    age_s: float | None
    failing: bool


class PodResourcesPoller:
    """One thread polls, and any thread may call `latest`."""

    def __init__(self, folder: Path, resource_prefix: str, clock: Callable[[], float]) -> None:
        self._kubelet = PodResources(folder)
        self._resources = resource_names(resource_prefix)
        self._clock = clock
        self._answer: tuple[frozenset[Allocation], float] | None = None
        self._backoff = Backoff(2 * POLL_INTERVAL_S, MAX_BACKOFF_S)
        self._failing = False

    def poll(self) -> float:
        """Ask the kubelet once, and return the seconds to wait before asking again."""
        allocations = self._kubelet.allocations()
        if allocations is None:
            self._failing = True
            # All of a node's callers share the kubelet's rate limit, so a refusal slows us down.
            return self._backoff.next_s()
        ours = frozenset(each for each in allocations if each.resource in self._resources)
        self._answer = (ours, self._clock())
        self._failing = False
        self._backoff.reset()
        return POLL_INTERVAL_S

    def latest(self) -> Attribution:
        failing = self._failing
        if self._answer is None:
            return Attribution(frozenset(), None, failing)
        allocations, answered_s = self._answer
        age_s = self._clock() - answered_s
        return Attribution(allocations if age_s <= STALE_AFTER_S else frozenset(), age_s, failing)
