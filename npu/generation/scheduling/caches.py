"""A model's KV caches, one on each NPC cluster, and what they take of DDR and host memory."""

from collections.abc import Sequence
from contextlib import suppress

from npu.cgroups import usable_memory_bytes
from npu.compiler.decoding.chunks import blocks_for
from npu.compiler.decoding.step import BLOCK_TOKENS, Decoder
from npu.errors import DeviceFullError, HostMemoryError
from npu.generation.scheduling.blocks import BlockPool
from npu.hardware.access.holder import HeldCluster
from npu.hardware.spec import format_size
from npu.memory_budget import MemoryBudget
from npu.runtime.decoding import allocate_cache


def default_blocks(
    decoder: Decoder, npc_clusters: Sequence[HeldCluster], budget: MemoryBudget, max_sequences: int
) -> int:
    """A quarter of the free memory, or up to half if one whole context needs that.

    The rest is for a step's temporaries and for other models.
    """
    free_bytes = min(each.free_bytes() for each in npc_clusters)
    if free_bytes < 2 * decoder.block_bytes:
        raise DeviceFullError(
            f"only {format_size(free_bytes)} of DDR is left for the KV cache, where a block of "
            f"{BLOCK_TOKENS} tokens takes {format_size(decoder.block_bytes)}; quantise the "
            "weights, or unload a model"
        )
    free = int(min(free_bytes, budget.most_bytes, usable_memory_bytes())) // decoder.block_bytes
    context = blocks_for(decoder.context_length)
    return max(min(max_sequences * context, free // 4), min(context, free // 2), 1)


class HostShare:
    """The host memory of all a model's caches, which is charged as blocks are touched.

    Past one context, they never take more than they leave for all other work.
    """

    def __init__(self, budget: MemoryBudget, block_bytes: int, assured_blocks: int) -> None:
        self._budget, self._block_bytes = budget, block_bytes
        self._assured_bytes = assured_blocks * block_bytes
        self._held = budget.reserve(0, "the KV cache", lasting=True)

    def charge(self, blocks: int, is_needed: bool) -> bool:
        """Blocks that are not needed would only spare some cached prefixes."""
        more_bytes = blocks * self._block_bytes
        size_bytes = self._held.size_bytes + more_bytes
        is_assured = is_needed and size_bytes <= self._assured_bytes
        if is_assured or size_bytes <= self._budget.most_bytes - more_bytes:
            with suppress(HostMemoryError):
                self._held.resize(size_bytes)
                return True
        return False

    def refund(self, blocks: int) -> None:
        self._held.resize(self._held.size_bytes - blocks * self._block_bytes)


class KvCache:
    """One NPC cluster's. All its DDR is reserved until it is closed."""

    def __init__(
        self, npc_cluster: HeldCluster, decoder: Decoder, blocks: int, host: HostShare
    ) -> None:
        self.npc_cluster, self._host = npc_cluster, host
        self.tensor = allocate_cache(npc_cluster, decoder, blocks)
        self.pool = BlockPool(blocks, host.charge)

    def clear(self) -> None:
        """Forget every block and give back its host memory. No step may be running."""
        if self.pool.touched:
            self.tensor.clear()
            self._forget()

    def close(self) -> None:
        self.tensor.close()
        self._forget()

    def _forget(self) -> None:
        self._host.refund(self.pool.touched)
        self.pool = BlockPool(self.pool.total, self._host.charge)
