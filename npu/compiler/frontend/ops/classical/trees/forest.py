"""A forest as arrays, from the attributes of TreeEnsemble or of the older two operators."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.classical.attributes import (
    check_length,
    check_range,
    floats,
    integers,
)
from npu.errors import quoted
from npu.isa.dtypes import Array

MAX_TREE_DEPTH = 65_536
# A column number must leave room for its copy, in 31 bits.
_MAX_FEATURES = 1 << 30


class Mode(IntEnum):
    """TreeEnsemble's codes."""

    BRANCH_LEQ, BRANCH_LT, BRANCH_GTE, BRANCH_GT, BRANCH_EQ, BRANCH_NEQ, BRANCH_MEMBER = range(7)


_LEAF = -1
_NAMED_MODES = {b"LEAF": _LEAF} | {x.name.encode(): x for x in Mode if x is not Mode.BRANCH_MEMBER}


@dataclass(frozen=True)
class Weights:
    """A sparse matrix of leaves by targets. Entries may repeat."""

    leaves: Array
    targets: Array
    values: Array
    leaf_count: int
    target_count: int


@dataclass(frozen=True)
class Forest:
    """A root or a child is the number of a branch node or, if negative, `~number` of a leaf.

    Nodes may have several parents, as in LightGBM's tests of categories.
    """

    roots: Array
    children: Array  # For each node: where a true test leads, and a false one.
    features: Array
    modes: Array
    thresholds: Array
    missing_is_true: Array
    members: dict[int, Array]  # The set of each BRANCH_MEMBER node.
    weights: Weights

    def __post_init__(self) -> None:
        if not len(self.roots):
            raise ValueError("it has no trees")
        check_range("nodes_featureids", self.features, _MAX_FEATURES)


def levels_of(children: Array) -> list[Array]:
    """The branch nodes in topological order: each is in a later level than all its parents."""
    parents_left = np.bincount(children[children >= 0], minlength=len(children))
    levels, level = [], np.flatnonzero(parents_left == 0)
    while len(level):
        levels.append(level)
        if len(levels) > MAX_TREE_DEPTH:
            raise ValueError(f"a tree has over {MAX_TREE_DEPTH} levels; train it with a max_depth")
        below = children[level].ravel()
        reached, counts = np.unique(below[below >= 0], return_counts=True)
        parents_left[reached] -= counts
        level = reached[parents_left[reached] == 0]
    if parents_left.any():
        raise ValueError("nodes_truenodeids and nodes_falsenodeids make a cycle")
    return levels


def _missing_is_true(b: Context, count: int) -> Array:
    flags = integers(b, name := "nodes_missing_value_tracks_true")
    check_length(name, len(flags) or count, count)
    return flags.astype(bool) if len(flags) else np.zeros(count, bool)


def read_indexed(b: Context) -> Forest:
    """TreeEnsemble's encoding, in which a child is a position among the nodes or the leaves."""
    b.ignore("nodes_hitrates")
    modes, targets = integers(b, "nodes_modes"), integers(b, "leaf_targetids")
    count, leaf_count, target_count = len(modes), len(targets), b.required("n_targets")
    check_range("nodes_modes", modes, len(Mode))
    check_range("leaf_targetids", targets, target_count)
    check_range("tree_roots", roots := integers(b, "tree_roots"), count)
    children = []
    for side in ("true", "false"):
        numbers = integers(b, name := f"nodes_{side}nodeids", count)
        is_leaf = integers(b, f"nodes_{side}leafs", count).astype(bool)
        check_range(name, numbers[is_leaf], leaf_count)
        check_range(name, numbers[~is_leaf], count)
        children.append(np.where(is_leaf, ~numbers, numbers))
    values = floats(b, "leaf_weights", leaf_count)
    return Forest(
        roots,
        np.stack(children, 1),
        integers(b, "nodes_featureids", count),
        modes,
        floats(b, "nodes_splits", count),
        _missing_is_true(b, count),
        _members(floats(b, "membership_values"), np.flatnonzero(modes == Mode.BRANCH_MEMBER)),
        Weights(np.arange(leaf_count), targets, values, leaf_count, target_count),
    )


def _members(values: Array, nodes: Array) -> dict[int, Array]:
    """A NaN ends each set, but the last may go without."""
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = sets if len(sets[-1]) else sets[:-1]
    if len(sets) != len(nodes):
        raise ValueError(f"membership_values must have {len(nodes)} sets, not {len(sets)}")
    return {node: each[~np.isnan(each)] for node, each in zip(nodes.tolist(), sets, strict=True)}


class _NodeIds:
    """Finds nodes by the ids of their tree and of themselves, which may be any integers."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        self._trees, self._nodes = np.unique(trees), np.unique(nodes)
        self._given = trees, nodes
        self._codes, self._positions = np.unique(self._encode(trees, nodes), return_index=True)
        if len(repeated := np.setdiff1d(np.arange(len(trees)), self._positions, True)):
            raise ValueError(f"tree {trees[repeated[0]]} has two nodes {nodes[repeated[0]]}")

    def _encode(self, trees: Array, nodes: Array) -> Array:
        tree_ranks = np.searchsorted(self._trees, trees)
        return np.asarray(tree_ranks * len(self._nodes) + np.searchsorted(self._nodes, nodes))

    def positions(self, name: str, trees: Array, nodes: Array) -> Array:
        ranks = np.searchsorted(self._codes, self._encode(trees, nodes))
        found = self._positions.take(ranks, mode="clip")
        is_wrong = (self._given[0][found] != trees) | (self._given[1][found] != nodes)
        if len(wrong := np.flatnonzero(is_wrong)):
            raise ValueError(
                f"{name} names node {nodes[wrong[0]]} of tree {trees[wrong[0]]}, "
                "which does not exist"
            )
        return found


def _named_modes(b: Context) -> Array:
    names = b.attribute("nodes_modes")
    if not names:
        raise ValueError("it has no trees")
    if unknown := set(names) - _NAMED_MODES.keys():
        name = min(unknown).decode(errors="replace")
        raise ValueError(f"nodes_modes has the unknown mode {quoted(name)}")
    return np.fromiter(map(_NAMED_MODES.__getitem__, names), np.int64)


def read_named(b: Context, prefix: str, target_count: int) -> Forest:
    """The older encoding: one list of branches and leaves, with ids. A root comes first.

    The attributes of the weights start with `prefix`.
    """
    b.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    count = len(modes := _named_modes(b))
    trees = integers(b, "nodes_treeids", count)
    ids, is_branch = _NodeIds(trees, integers(b, "nodes_nodeids", count)), modes != _LEAF
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    children = [
        numbers[ids.positions(name, trees[is_branch], integers(b, name, count)[is_branch])]
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    ]
    targets = integers(b, f"{prefix}_ids")
    check_range(f"{prefix}_ids", targets, target_count)
    owners = (integers(b, f"{prefix}_{each}ids", len(targets)) for each in ("tree", "node"))
    leaves = ~numbers[ids.positions(f"{prefix}_nodeids", *owners)]
    values = floats(b, f"{prefix}_weights", len(targets))
    kept = leaves >= 0  # Old exporters give weights to branches too, which mean nothing.
    return Forest(
        numbers[np.sort(np.unique(trees, return_index=True)[1])],
        np.stack(children, 1),
        integers(b, "nodes_featureids", count)[is_branch],
        modes[is_branch],
        floats(b, "nodes_values", count)[is_branch],
        _missing_is_true(b, count)[is_branch],
        {},
        Weights(leaves[kept], targets[kept], values[kept], int(np.sum(~is_branch)), target_count),
    )
