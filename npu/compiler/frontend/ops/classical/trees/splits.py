"""Rewrites every test of a forest as `key > limit`, on the integer keys of `classical.keys`.

    x < t, x >= t   ->  the limit is the key before t's
    x in {a, b}     ->  a balanced search tree over the limits a - 1, a, b - 1 and b
    x is NaN        ->  a node reads the copy of its feature in which NaN is last, or first

So all nodes are alike, and the traversal's cost does not depend on the modes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npu.compiler.frontend.ops.classical.keys import constant_keys, nan_key
from npu.compiler.frontend.ops.classical.trees.forest import Forest, Mode, levels_of
from npu.isa.dtypes import Array, DType


@dataclass(frozen=True)
class Splits:
    """Roots and children are numbered as in a `Forest`."""

    dtype: DType  # The floats whose keys are compared.
    roots: Array
    children: Array  # For each node: where a key up to its limit leads, and a greater one.
    features: Array
    limits: Array
    nan_first: Array
    levels: list[Array]

    def over_trees(self, combine: np.ufunc, of_leaves: Array, per_level: int = 0) -> Array:
        """For each tree, the values of its leaves combined bottom up."""
        # A leaf's negative number counts from the end.
        values = np.concatenate([np.zeros(len(self.children), np.int64), of_leaves[::-1]])
        for level in reversed(self.levels):
            values[level] = combine.reduce(values[self.children[level]], 1) + per_level
        return np.asarray(values[self.roots])


def splits_of(forest: Forest, input_type: DType) -> Splits:
    """Keys are of FP32 unless that would round a feature or a threshold."""
    levels = levels_of(forest.children)
    numbers = np.concatenate([forest.thresholds, *forest.members.values()])
    with np.errstate(over="ignore"):
        is_single = np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True)
    dtype = input_type if is_single else DType.FP64
    modes, nan = forest.modes, nan_key(dtype)
    limits = constant_keys(forest.thresholds.astype(dtype.numpy))
    low_is_true = np.isin(modes, (Mode.BRANCH_LEQ, Mode.BRANCH_LT))
    limits -= np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE))
    is_never_true = np.isnan(forest.thresholds)
    limits[is_never_true] = np.where(low_is_true, -nan, nan - 1)[is_never_true]
    children = np.where(low_is_true[:, None], forest.children, forest.children[:, ::-1])
    features, nan_first = forest.features, forest.missing_is_true == low_is_true
    added: list[tuple[int, int, int, int]] = []  # A feature, a limit and two children.

    def search(feature: int, bounds: Sequence[int], ends: Sequence[int]) -> int:
        """The node that leads to `ends[n]`, for a key above n of the bounds."""
        if not bounds:
            return ends[0]
        middle = len(bounds) // 2
        low = search(feature, bounds[:middle], ends[: middle + 1])
        high = search(feature, bounds[middle + 1 :], ends[middle + 1 :])
        added.append((feature, bounds[middle], low, high))
        return len(modes) + len(added) - 1

    for node, members, has_nan, inside, outside in _set_tests(forest):
        keys = {*constant_keys(members.astype(dtype.numpy)).tolist()} - {nan}
        bounds = [each for key in sorted(keys | {nan}) for each in (key - 1, key)][:-1]
        ends = [outside, inside] * len(keys) + [outside, inside if has_nan else outside]
        if keys and not has_nan:
            bounds, ends = bounds[:-1], ends[:-1]
        search(features[node], bounds, ends)
        _, limits[node], *children[node] = added.pop()
        nan_first[node] = False
    if np.any(modes >= Mode.BRANCH_EQ):
        new = np.array(added, np.int64).reshape(-1, 4)
        features = np.concatenate([features, new[:, 0]])
        limits = np.concatenate([limits, new[:, 1].astype(limits.dtype)])
        children = np.concatenate([children, new[:, 2:]])
        nan_first = np.pad(nan_first, (0, len(new)))
        levels = levels_of(children)
    return Splits(dtype, forest.roots, children, features, limits, nan_first, levels)


def _set_tests(forest: Forest) -> Iterator[tuple[int, Array, bool, int, int]]:
    """Each test of membership: its node, its set, whether NaN is in it, and where each case leads.

    A chain `x == a or x == b`, which is how the older operators spell a set, becomes one test.
    """
    (if_true, if_false), count = forest.children.T, len(forest.modes)
    references = np.concatenate([forest.roots, if_true, if_false])
    parents = np.bincount(references[references >= 0], minlength=count)
    is_equality, following = forest.modes == Mode.BRANCH_EQ, np.maximum(if_false, 0)
    continues = is_equality & (if_false >= 0) & is_equality[following] & (parents[following] == 1)
    continues &= (forest.features == forest.features[following]) & (if_true == if_true[following])
    for node in np.setdiff1d(np.flatnonzero(forest.modes >= Mode.BRANCH_EQ), if_false[continues]):
        chain = [node]
        while continues[chain[-1]]:
            chain.append(if_false[chain[-1]])
        members = forest.members.get(node, forest.thresholds[chain])
        if forest.modes[node] == Mode.BRANCH_NEQ:  # NaN is unequal to everything.
            yield node, members, False, if_false[node], if_true[node]
        else:
            has_nan = bool(forest.missing_is_true[chain].any())
            yield node, members, has_nan, if_true[node], if_false[chain[-1]]
