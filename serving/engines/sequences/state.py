"""One sequence's implicit state, on one NPC cluster."""

from contextlib import ExitStack

from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from serving.core.card_tensor import CardTensor, has_lost_its_ddr
from serving.core.tensors import Tensors

_PURPOSE = "a sequence's state"


class State:
    """It is charged to DDR and to host memory until it is closed. Raises if either is full."""

    def __init__(self, npc_cluster: HeldCluster, values: Tensors, memory: MemoryBudget) -> None:
        self.npc_cluster, self._losses = npc_cluster, npc_cluster.losses()
        self.size_bytes = sum(each.nbytes for each in values.values())
        self._tensors: dict[str, CardTensor] = {}
        with ExitStack() as held:
            held.callback(memory.reserve(self.size_bytes, _PURPOSE).release)
            for name, value in values.items():
                self._tensors[name] = tensor = CardTensor(npc_cluster, value.copy(), _PURPOSE)
                held.callback(tensor.close)
            self.close = held.pop_all().close

    @property
    def values(self) -> Tensors:
        return {name: tensor.data for name, tensor in self._tensors.items()}

    @property
    def is_lost(self) -> bool:
        return has_lost_its_ddr(self.npc_cluster, self._losses)

    def fits(self, values: Tensors) -> bool:
        return all(tensor.shape == values[name].shape for name, tensor in self._tensors.items())

    def overwrite(self, values: Tensors) -> None:
        """With values that fit. It cannot fail, so it can be a part of a commit."""
        for name, tensor in self._tensors.items():
            tensor.data[...] = values[name]
