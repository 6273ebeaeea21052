"""The ids by which the kubelet knows devices. It checkpoints them, so their forms never change."""

import re

from npu.hardware.ids import ClusterId
from npu.hardware.state.node import card_clusters

_NUMBER = "(0|[1-9][0-9]{0,8})"
_CARD_OR_REPLICA = re.compile(f"card-{_NUMBER}(?:-share-{_NUMBER})?")
_NPC_CLUSTER = re.compile(f"cluster-{_NUMBER}")


def id_of_card(card: int) -> str:
    return f"card-{card}"


def id_of_npc_cluster(npc_cluster_id: ClusterId) -> str:
    return f"cluster-{int(npc_cluster_id)}"


def id_of_replica(card: int, replica: int) -> str:
    return f"card-{card}-share-{replica}"


def npc_clusters_of(device_id: str) -> tuple[ClusterId, ...] | None:
    """The NPC clusters of a device, or None if the id is not one of ours."""
    if match := _CARD_OR_REPLICA.fullmatch(device_id):
        return tuple(card_clusters(int(match[1])))
    if match := _NPC_CLUSTER.fullmatch(device_id):
        return (ClusterId.from_number(int(match[1])),)
    return None
