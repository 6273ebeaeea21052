"""Which containers have which NPC clusters, whether or not a process is using them."""

from collections.abc import Callable
from dataclasses import dataclass

from npu.hardware.ids import ClusterId


@dataclass(frozen=True, order=True)
class Allocation:
    """`resource` is an extended resource's name or, for a claimed device, its DRA driver's."""

    npc_cluster: ClusterId
    resource: str
    namespace: str
    pod: str
    container: str

    @property
    def is_claimed(self) -> bool:
        return "/" not in self.resource


# Asks the kubelet, and so may block. It returns None while that is not known.
ListAllocations = Callable[[], frozenset[Allocation] | None]
