"""Combines the weights of the leaves that a row reaches into one score for each target."""

from dataclasses import replace
from functools import reduce

import numpy as np

from npu.compiler.frontend.common.indices import rows_at
from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.classical.attributes import as_rows
from npu.compiler.frontend.ops.classical.trees.forest import Forest, Weights
from npu.compiler.frontend.ops.classical.trees.splits import splits_of
from npu.compiler.frontend.ops.classical.trees.traversal import (
    final_slots,
    slot_contents,
    tree_columns,
)
from npu.compiler.ir.graph import Node
from npu.isa import functions
from npu.isa.dtypes import Array, DType

# Leaves list their weights sparsely, so a small file could ask for a table of any size.
MAX_LEAF_WEIGHTS = 1 << 27
# Trees are taken in chunks, so that a row has about this many weights in memory at a time.
_CHUNK_WEIGHTS, _MAX_CHUNKS = 1 << 12, 64
# A sum in the order of the trees takes a primitive for each.
_MAX_ORDERED_TREES = 1024


class Leaves:
    """The leaf that each row of `x` reaches in each tree. Scores have the type `dtype`."""

    def __init__(self, b: Context, x: Node, forest: Forest) -> None:
        self.dtype = DType.FP64 if x.dtype is DType.FP64 else DType.FP32
        self._b, self._weights, self.tree_count = b, forest.weights, len(forest.roots)
        self._splits = splits = splits_of(forest, self.dtype)
        depths = splits.over_trees(np.maximum, np.zeros(forest.weights.leaf_count, np.int64), 1)
        self._slots = final_slots(b, b.cast(as_rows(b, x), self.dtype), splits, depths)
        self._leaf_in_slot = np.maximum(~slot_contents(splits), 0)
        self._check_size(1)
        self._tree_targets = self._target_of_each_tree()

    def _check_size(self, width: int) -> None:
        rows, targets = len(self._leaf_in_slot), self._weights.target_count
        if max(max(rows, self._weights.leaf_count) * width, targets) > MAX_LEAF_WEIGHTS:
            raise ValueError(
                f"its {rows} nodes and {targets} targets need over {MAX_LEAF_WEIGHTS} weights; "
                "train fewer or smaller trees"
            )

    def _target_of_each_tree(self) -> Array | None:
        """In gradient boosting each tree has one target, and the targets have as many trees."""
        weights = self._weights
        lowest = np.full(weights.leaf_count, weights.target_count)
        highest = np.full(weights.leaf_count, -1)
        np.minimum.at(lowest, weights.leaves, weights.targets)
        np.maximum.at(highest, weights.leaves, weights.targets)
        targets = self._splits.over_trees(np.minimum, np.minimum(lowest, highest))
        same = np.array_equal(targets, self._splits.over_trees(np.maximum, highest))
        if not same or targets.min() < 0 or self.tree_count % weights.target_count:
            return None
        return (
            targets if np.ptp(np.bincount(targets, minlength=weights.target_count)) == 0 else None
        )

    def are_weighted(self) -> Node | None:
        """For each row and target, whether some leaf gives it a weight. None if always."""
        weights = self._weights
        if self._tree_targets is not None:
            return None
        entries = np.unique(weights.leaves * weights.target_count + weights.targets)
        if len(entries) == weights.leaf_count * weights.target_count:
            return None
        marks = replace(weights, values=np.ones(len(weights.values)))
        return self._b.apply("lt", 0, self._combined("max", marks, in_order=False))

    def scores(self, function: str, in_order: bool = False) -> Node:
        """(rows, targets), by `add`, `min` or `max`. A target with no weight scores zero.

        A sum is made in FP64, or with `in_order` tree by tree, which rounds as ONNX Runtime does.
        """
        found = self._combined(function, self._weights, in_order)
        if function != "add" and (are_weighted := self.are_weighted()):
            return self._b.apply("select", are_weighted, found, 0)
        return found

    def _combined(self, function: str, weights: Weights, in_order: bool) -> Node:
        b, slots, targets = self._b, self._slots, weights.target_count
        if self._tree_targets is not None:  # Each round of boosting acts as one tree.
            rounds = np.argsort(self._tree_targets, kind="stable").reshape(targets, -1).T
            slots = tree_columns(b, slots, rounds.ravel())
            slots = b.reshape(slots, (slots.shape[0], *rounds.shape))
            weights = replace(weights, targets=np.zeros_like(weights.targets), target_count=1)
        table, count = self._table(function, weights), slots.shape[1]
        assert isinstance(count, int)
        in_order = in_order and count <= _MAX_ORDERED_TREES
        chunk = max(_CHUNK_WEIGHTS // targets, -(-count // _MAX_CHUNKS))
        terms: list[Node] = []
        for start in range(0, count, chunk):
            length = min(chunk, count - start)
            found = rows_at(b, table, b.slice(slots, 1, start, length), from_end=False)
            found = b.reshape(found, (slots.shape[0], length, targets))
            if in_order:
                terms += (b.slice(found, 1, tree, 1) for tree in range(length))
            else:
                wide = b.cast(found, DType.FP64) if function == "add" else found
                terms.append(b.reduce(function, wide, [1]))
        total = reduce(lambda earlier, term: b.apply(function, earlier, term), terms)
        return b.squeeze(b.cast(total, self.dtype), [1])

    def _table(self, function: str, weights: Weights) -> Node:
        """The weights of the leaf in each slot."""
        self._check_size(weights.target_count)
        identity = functions.reduction_identity(function, self.dtype)
        table = np.full((weights.leaf_count, weights.target_count), identity)
        with np.errstate(all="ignore"):
            values = weights.values.astype(table.dtype)
            functions.REDUCTIONS[function].at(table, (weights.leaves, weights.targets), values)
        return self._b.constant(table[self._leaf_in_slot], self.dtype)
