"""A tensor that the daemon leaves in an NPC cluster's DDR, between two runs."""

import numpy as np

from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.runtime.device.tensor import DeviceTensor


class CardTensor:
    """A device tensor of any of the protocol's numeric types. It takes over `data`."""

    def __init__(self, npc_cluster: HeldCluster, data: Array, purpose: str) -> None:
        self.npc_cluster, self.size_bytes = npc_cluster, data.nbytes
        self.dtype, self.shape = data.dtype, data.shape
        self._losses = npc_cluster.losses()
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        self._tensor = DeviceTensor(npc_cluster, DType.UINT8, raw.shape, raw, purpose)

    @property
    def data(self) -> Array:
        """The storage itself, for a program's input."""
        return self._tensor.data.view(self.dtype).reshape(self.shape)

    @property
    def is_lost(self) -> bool:
        return has_lost_its_ddr(self.npc_cluster, self._losses)

    def close(self) -> None:
        self._tensor.close()


def has_lost_its_ddr(npc_cluster: HeldCluster, earlier_losses: int) -> bool:
    return bool(npc_cluster.health().problem) or npc_cluster.losses() != earlier_losses
