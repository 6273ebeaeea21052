"""Balances a pipeline: cuts the layers into parts with similar weights and small live tensors."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from npu.compiler.ir.graph import Node
from npu.compiler.multicluster.layers import Layer, constant_bytes, typical_bytes
from npu.errors import DeviceMemoryError, quoted
from npu.hardware.spec import format_size
from npu.isa.dtypes import Array

# The fractions of an NPC cluster's DDR that a part's weights may take, tried in turn. Activations
# need the rest.
FILLS = (0.75, 0.9, 0.97, 1.0)
# At this penalty, halving a typical cut is worth moving a sixth of a part's weights next door.
_CROSSING_PENALTY = 0.1


def choose_cuts(layers: Sequence[Layer], count: int, ddr_bytes: int) -> list[range]:
    """`count` ranges of layers, or fewer if there are too few layers with weights.

    Raises DeviceMemoryError if no cuts make the weights fit.
    """
    _check_each_fits(layers, ddr_bytes)
    crossing = _crossing_bytes(layers)
    boundaries = _candidates(layers, crossing)
    weights = _Weights(layers, boundaries)
    typical_crossing = max(np.median(crossing[boundaries[1:-1] or [0]]), 1)
    penalties = _CROSSING_PENALTY * crossing[boundaries] / typical_crossing
    count = min(count, len(boundaries) - 1)
    for fill in FILLS:
        if chosen := _cheapest(weights, penalties, count, fill * ddr_bytes):
            return [range(boundaries[start], boundaries[end]) for start, end in pairwise(chosen)]
    raise DeviceMemoryError(
        f"the model's {format_size(int(weights.onwards(0)[-1]))} of weights do not fit in {count} "
        f"clusters of {format_size(ddr_bytes)}; it needs at least "
        f"clusters={_fewest_parts(weights, ddr_bytes)}"
    )


def _check_each_fits(layers: Sequence[Layer], ddr_bytes: int) -> None:
    for layer in layers:
        if (size_bytes := sum(map(constant_bytes, layer.constants))) > ddr_bytes:
            largest = max(layer.constants, key=constant_bytes)
            readers = [node for node in layer.nodes if largest in node.inputs]
            node = (readers or layer.nodes or [largest])[0]
            raise DeviceMemoryError(
                f"node {quoted(node.origin)} has {format_size(size_bytes)} of weights, and a "
                f"cluster {format_size(ddr_bytes)} of DDR; `clusters=` cannot split one operator, "
                "so cut it up in the model, or use a lower precision"
            )


def _crossing_bytes(layers: Sequence[Layer]) -> Array:
    """The live bytes at a cut before each layer, and after the last."""
    made = {node: number for number, layer in enumerate(layers) for node in layer.nodes}
    last_read = {node: number for number, layer in enumerate(layers) for node in layer.operands}
    changes = np.zeros(len(layers) + 1)
    for node, number in last_read.items():
        changes[made[node] + 1] += typical_bytes(node)
        changes[number + 1] -= typical_bytes(node)
    return changes.cumsum()


def _candidates(layers: Sequence[Layer], crossing: Array) -> list[int]:
    """Both ends, and the cheapest cut between each layer that has weights and the next."""
    weighty = [number for number, layer in enumerate(layers) if layer.constants]
    inner = (a + 1 + int(crossing[a + 1 : b + 1].argmin()) for a, b in pairwise(weighty))
    return [0, *inner, len(layers)]


class _Weights:
    """What a part must hold. A constant that several parts read counts in each of them."""

    def __init__(self, layers: Sequence[Layer], boundaries: Sequence[int]) -> None:
        self.boundaries = len(boundaries)
        latest: dict[Node, int] = {}
        uses = []
        for start, span in enumerate(pairwise(boundaries)):
            for node in (each for layer in layers[slice(*span)] for each in layer.constants):
                uses.append((start, latest.get(node, -1), constant_bytes(node)))
                latest[node] = start
        self._starts, self._earlier, self._sizes = np.array(uses, np.int64).reshape(-1, 3).T

    def onwards(self, start: int) -> Array:
        """The bytes of a part that starts at this boundary, for each later one where it may end."""
        first = (self._starts >= start) & (self._earlier < start)
        spans = self.boundaries - 1 - start
        return np.bincount(self._starts[first] - start, self._sizes[first], spans).cumsum()


def _cheapest(
    weights: _Weights, penalties: Array, count: int, most_bytes: float
) -> list[int] | None:
    """Dynamic programming: minimise the squares of the parts' weights plus the cuts' penalties."""
    even_bytes = max(weights.onwards(0)[-1], 1) / count
    # By the number of parts, and the boundary where the last ends.
    costs = np.full((count + 1, weights.boundaries), np.inf)
    costs[0, 0] = 0
    starts = np.zeros(costs.shape, np.int64)
    for start in range(weights.boundaries - 1):
        held, ends = weights.onwards(start), slice(start + 1, None)
        own = np.where(held <= most_bytes, (held / even_bytes) ** 2 + penalties[ends], np.inf)
        offers = costs[:-1, start, None] + own
        starts[1:, ends][offers < costs[1:, ends]] = start
        costs[1:, ends] = np.minimum(costs[1:, ends], offers)
    if np.isinf(costs[count, -1]):
        return None
    chosen = [weights.boundaries - 1]
    for parts in range(count, 0, -1):
        chosen.insert(0, int(starts[parts, chosen[0]]))
    return chosen


def _fewest_parts(weights: _Weights, ddr_bytes: int) -> int:
    start = parts = 0
    while start < weights.boundaries - 1:
        start += int((weights.onwards(start) <= ddr_bytes).sum())
        parts += 1
    return parts
