"""The ids by which the kubelet knows devices. It checkpoints them, so their forms never change."""

import re

from npu.hardware.ids import ClusterId
from npu.hardware.state.node import card_clusters

_NUMBER = "(0|[1-9][0-9]{0,8})"
_CARD_OR_SHARE = re.compile(f"card-{_NUMBER}(?:-share-{_NUMBER})?")
_CLUSTER = re.compile(f"cluster-{_NUMBER}")


def id_of_card(card: int) -> str:
    return f"card-{card}"


def id_of_cluster(cluster_id: ClusterId) -> str:
    return f"cluster-{int(cluster_id)}"


def id_of_share(card: int, share: int) -> str:
    return f"card-{card}-share-{share}"


def clusters_of(device_id: str) -> tuple[ClusterId, ...] | None:
    """The NPC clusters that a device gives its holder, or None if the id is not one of ours."""
    if match := _CARD_OR_SHARE.fullmatch(device_id):
        return tuple(card_clusters(int(match[1])))
    if match := _CLUSTER.fullmatch(device_id):
        return (ClusterId.from_number(int(match[1])),)
    return None
