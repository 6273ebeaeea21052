"""Level-by-level traversal: each step takes every row one level down every tree, by two gathers.

The state is a *slot* for each row and tree. Slots 2n and 2n + 1 hold the children of node n, and
the roots follow them. A slot has its node's limit, its column of keys, and its children's first
slot. That of a leaf leads back to itself, so a row that arrives early waits there.

Tables grow with the nodes, and the work with the depths of the trees.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from npu.compiler.frontend.common.indices import counting, flattened, rows_at
from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.classical.keys import keys_of
from npu.compiler.frontend.ops.classical.trees.splits import Splits
from npu.compiler.ir.flow_builder import Iteration
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import Array, DType

# Deeper levels are a loop, which keeps the program small but needs the host during a run.
MAX_UNROLLED_LEVELS = 128
# Trees that have ended leave the state once they are this share of it.
_ENDED_SHARE = 0.25
# Sorting the trees by depth, and putting them back, costs about as much as so many levels.
_SORTING_LEVELS = 2


def slot_contents(splits: Splits) -> Array:
    """The node or leaf in each slot."""
    return np.concatenate([splits.children.ravel(), splits.roots])


def final_slots(b: Context, x: Node, splits: Splits, depths: Array) -> Node:
    """(rows, features) -> (rows, trees): the slot of the leaf that each row reaches."""
    stepper, depths = _Stepper(b, x, splits), np.maximum(depths, 1)
    order = np.arange(len(depths))
    if depths.mean() + _SORTING_LEVELS < depths.max() * (1 - _ENDED_SHARE / 2):
        order = np.argsort(-depths, kind="stable")
    slots = b.constant(splits.children.size + order[None], DType.INT32)
    ended: list[Node] = []
    level = 0
    for last_level, remaining in _stages(depths[order]):
        while level < min(last_level, MAX_UNROLLED_LEVELS):
            slots, level = stepper.step(slots), level + 1
        if level < last_level:
            (slots,), _ = b.loop(b.sizes(last_level - level), [slots], stepper.iteration)
            level = last_level
        ended.insert(0, b.slice(slots, 1, remaining, slots.shape[1] - remaining))
        slots = b.slice(slots, 1, 0, remaining)
    return tree_columns(b, b.concat(ended, 1), np.argsort(order))


def tree_columns(b: Context, slots: Node, trees: Array) -> Node:
    if slots.shape[1] == len(trees) and np.array_equal(trees, np.arange(len(trees))):
        return slots
    return b.call("Gather", slots, b.constant(trees, DType.INT32), axis=1)


def _stages(depths: Array) -> Iterator[tuple[int, int]]:
    """The level at which each stage ends, and how many of the first trees go on after it."""
    deepest_from = np.maximum.accumulate(depths[::-1])[::-1]
    remaining = len(depths)
    while remaining:
        level = int(deepest_from[int(remaining * (1 - _ENDED_SHARE))])
        remaining = int(np.sum(deepest_from > level))
        yield level, remaining


class _Stepper:
    def __init__(self, b: Context, x: Node, splits: Splits) -> None:
        self._b = b
        features = int(splits.features.max(initial=0)) + 1
        if isinstance(x.shape[1], int) and x.shape[1] < features:
            raise ValueError(f"it tests feature {features - 1}, but its input is {x.type}")
        x = b.cast(b.slice(x, 1, 0, features), splits.dtype)
        copies, copy_of = np.unique(splits.nan_first, return_inverse=True)
        keys = [keys_of(b, x, nan_first) for nan_first in copies.tolist() or [False]]
        self._width = features * len(keys)
        self._keys = flattened(b, b.concat(keys, 1))
        self._row_starts = b.mul(counting(b, x.shape[0], DType.INT32, 1), self._width)
        self._column_bits = (self._width - 1).bit_length()
        self._make_tables(splits, splits.features + copy_of * features)

    def _make_tables(self, splits: Splits, columns: Array) -> None:
        """A *link* is a first slot and a column. If it fits, it shares a word with the limit."""
        contents = slot_contents(splits)
        is_node = contents >= 0
        nodes = contents[is_node]
        links = np.arange(len(contents)) << self._column_bits
        links[is_node] = 2 * nodes << self._column_bits | columns[nodes]
        limits = np.full(len(contents), np.iinfo(splits.limits.dtype).max)
        limits[is_node] = splits.limits[nodes]
        self._link_type = DType.INT32 if links.max() < 1 << 31 else DType.INT64
        self._limits: Node | None = None
        if self._link_type is self._keys.dtype is DType.INT32:
            links |= limits << 32
        else:
            self._limits = self._b.constant(limits, self._keys.dtype)
        self._links = self._b.constant(links, DType.INT64)

    def step(self, slots: Node) -> Node:
        b, bits = self._b, self._column_bits
        links = rows_at(b, self._links, slots, from_end=False)
        columns = b.cast(b.apply("and", links, (1 << bits) - 1), DType.INT32)
        # The bound changes nothing, but proves that a row reads only its own keys.
        places = b.add(self._row_starts, b.apply("min", columns, self._width - 1))
        keys = rows_at(b, self._keys, places, from_end=False)
        if self._limits:
            limits = rows_at(b, self._limits, slots, from_end=False)
        else:
            limits = b.cast(b.apply("shr", links, 32), DType.INT32)
        firsts = b.cast(b.apply("shr", b.cast(links, self._link_type), bits), DType.INT32)
        return b.add(firsts, b.cast(b.apply("lt", limits, keys), DType.INT32))

    def iteration(self, _: Node, state: Sequence[Node], __: Sequence[Node]) -> Iteration:
        return Iteration([self.step(state[0])])
