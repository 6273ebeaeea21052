"""The tensors of one request to an ensemble. Those between two steps stay in DDR."""

from collections.abc import Sequence

from npu.errors import CardFaultError, DeviceFullError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.runtime.device.tensor import count_peer_copy
from npu.runtime.device.watchdog import fault_error
from serving.core.card_tensor import CardTensor
from serving.system.blocking import run_cancellable


class LostTensorError(CardFaultError):
    """The NPC cluster that held a tensor died before the next step had read it."""


class RequestTensors:
    """Close it however the request ends. Strings, and what the host made, are on the host."""

    def __init__(self, npc_clusters: Sequence[HeldCluster]) -> None:
        self._npc_clusters = npc_clusters
        self._values: dict[str, Array | CardTensor] = {}
        self._copies: set[tuple[str, HeldCluster]] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Array:
        value = self._values[name]
        return value.data if isinstance(value, CardTensor) else value

    def put(self, name: str, data: Array, leased: HeldCluster | None = None) -> None:
        """If the NPC cluster that its step leased is dead or full, the step ran on another."""
        if leased is None or data.dtype.hasobject:
            self._values[name] = data
            return
        working = [
            x for x in dict.fromkeys((leased, *self._npc_clusters)) if not x.health().problem
        ]
        for npc_cluster in working:
            try:
                self._values[name] = CardTensor(npc_cluster, data, f"the tensor {quoted(name)}")
                return
            except DeviceFullError:
                if npc_cluster is working[-1]:
                    raise
        raise fault_error(leased, leased.health().problem)

    async def count_read(self, name: str, reader: HeldCluster | None) -> None:
        """A step has read it. On another NPC cluster that took a peer copy, made once for all."""
        if not isinstance(value := self._values.get(name), CardTensor):
            return
        source = value.npc_cluster
        if value.is_lost:
            raise LostTensorError(f"{source.id} had a fault while it held tensor {quoted(name)}")
        if reader in (None, source) or (name, reader) in self._copies or reader.health().problem:
            return
        self._copies.add((name, reader))
        try:
            if source.health().active or reader.health().active:  # A copy waits out a hang.
                await run_cancellable(count_peer_copy, value.size_bytes, source, reader)
            else:
                count_peer_copy(value.size_bytes, source, reader)
        except CardFaultError as error:
            raise LostTensorError(str(error)) from None

    def free(self, name: str) -> None:
        if isinstance(value := self._values.pop(name, None), CardTensor):
            value.close()

    def close(self) -> None:
        for name in list(self._values):
            self.free(name)
