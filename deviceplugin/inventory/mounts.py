"""What a container is given with its NPC clusters, whichever API allocates them."""

from dataclasses import dataclass
from pathlib import Path

from npu.hardware.access.visibility import STATE_DIR_VARIABLE
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import HOLDERS_FOLDER, NODE_STATE_DIR, cluster_folder, find_holders

# Where two devices set one variable, either wins, so all must set the same value.
CONTAINER_ENV = {STATE_DIR_VARIABLE: str(NODE_STATE_DIR)}


@dataclass(frozen=True)
class Mount:
    container_path: str
    host_path: str
    read_only: bool


def npc_cluster_mounts(state_dir: Path, npc_cluster_id: ClusterId) -> tuple[Mount, ...]:
    """The NPC cluster's folder read-only, and over that its holders' folder, writable."""
    inside = cluster_folder(NODE_STATE_DIR, npc_cluster_id)
    outside = cluster_folder(state_dir, npc_cluster_id)
    return (
        Mount(str(inside), str(outside), read_only=True),
        Mount(str(inside / HOLDERS_FOLDER), str(find_holders(outside)), read_only=False),
    )
