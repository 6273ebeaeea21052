"""Seeded random forests against ONNX Runtime, and forests that are extreme or malformed."""

import numpy as np
import pytest

import npu
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.compiler.frontend.ops.classical.trees import aggregation, forest, traversal
from npu.errors import InputError, ModelError
from tests.support.classical import (
    NUMBERS,
    TRANSFORMS,
    assert_same,
    check,
    one_node,
    random_forest,
    random_rows,
    single_threaded,
    tensor,
)

TYPES = [np.float32, np.float64, np.int64, np.int32]
SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(8, 200))]


def leaf_weights(random, kind, targets, low, high):
    """For some of the targets, for all, or as in boosting for one that depends on the tree."""

    def weights_of(tree):
        some = random.permutation(targets)[: random.integers(1, targets + 1)].tolist()
        chosen = [some, range(targets), [tree % targets]][kind]
        return {target: random.uniform(low, high) for target in chosen}

    return weights_of


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_regressor(seed):
    random = np.random.default_rng(seed)
    x, targets = random_rows(random, 3, TYPES[seed // 4 % 2]), int(random.integers(1, 4))
    weights_of = leaf_weights(random, seed % 3, targets, 0.01, 0.07)
    trees = random_forest(random, "target", weights_of, trees=6, depth=lambda tree: 7 - tree)
    settings = {
        "aggregate_function": ["SUM", "AVERAGE", "MIN", "MAX"][seed % 4],
        "post_transform": TRANSFORMS[seed % 5],
        # ONNX Runtime may leave out the base value of a target that gets no weight.
        "base_values": random.uniform(0, 0.05, targets if seed % 3 else 0),
    }
    check(one_node("TreeEnsembleRegressor", x, n_targets=targets, **trees, **settings), x)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_classifier(seed):
    random = np.random.default_rng(seed)
    x, classes = random_rows(random, 3, TYPES[seed % 4]), int(random.integers(3, 5))
    weights_of = leaf_weights(random, random.integers(3), classes, random.choice([-1, 0]), 1)
    settings = {
        "classlabels_int64s": random.permutation(9)[:classes],
        "post_transform": TRANSFORMS[seed % 3],
        "base_values": random.normal(size=classes * random.integers(2)),
    }
    trees = random_forest(random, "class", weights_of, trees=int(random.choice([1, 2 * classes])))
    check(one_node("TreeEnsembleClassifier", x, **trees, **settings), x)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize(("target", "low", "base"), [(0, 0, []), (0, -0.3, [0.1]), (1, 0, [])])
def test_a_binary_classifier_with_weights_for_one_class(transform, target, low, base):
    random = np.random.default_rng(0)
    x = random_rows(random, 3)
    trees = random_forest(random, "class", lambda _: {target: random.uniform(low, 0.2)}, depth=2)
    settings = {"classlabels_int64s": [5, 7], "post_transform": transform, "base_values": base}
    labels, _ = check(one_node("TreeEnsembleClassifier", x, **trees, **settings), x)
    assert set(labels) == {5, 7}


def test_two_classes_with_weights_of_their_own_give_the_better_label():
    """ONNX Runtime gives 1 if the second score is positive and else 0, whatever the labels are."""
    random = np.random.default_rng(0)
    x = random_rows(random, 3)
    trees = random_forest(random, "class", lambda _: dict(enumerate(random.random(2))))
    model = one_node("TreeEnsembleClassifier", x, **trees, classlabels_int64s=[5, 7])
    labels, scores = npu.InferenceSession(model).run(None, {"x": x})
    assert labels.tolist() == [(5, 7)[each] for each in scores.argmax(1)]


@pytest.mark.parametrize("classes", [2, 3])
def test_tied_votes_give_the_same_label(classes):
    """Ten votes of 0.05 add up to more than a half."""
    random = np.random.default_rng(0)
    x = random_rows(random, 3, rows=200)

    def vote(_):
        return {0: random.integers(2) / 20} if classes == 2 else {int(random.integers(3)): 0.05}

    trees = random_forest(random, "class", vote, trees=20, depth=3)
    model = one_node("TreeEnsembleClassifier", x, **trees, classlabels_int64s=np.arange(classes))
    second, best = np.sort(check(model, x)[1])[:, -2:].T
    assert np.any(best - second < 1e-6)


def indexed_forest(random, dtype, count=24, leaves=9, targets=2):
    """TreeEnsemble's attributes. Nodes and leaves have several parents."""
    modes = random.integers(7, size=count)
    sets = [[*random.choice([0, 1, 2, 3], 3, replace=False), np.nan] for _ in modes[modes == 6]]
    attributes = {
        "nodes_modes": tensor(modes, np.uint8),
        "nodes_splits": tensor(random.choice(NUMBERS, count), dtype),
        "nodes_featureids": random.integers(3, size=count),
        "nodes_missing_value_tracks_true": random.integers(2, size=count),
        "leaf_targetids": random.integers(targets, size=leaves),
        "leaf_weights": tensor(random.uniform(0.1, 0.2, leaves), dtype),
        "tree_roots": [0, 1, 2],
        "n_targets": targets,
    } | ({"membership_values": tensor(np.ravel(sets), dtype)} if sets else {})
    for side, first in (("true", 3), ("false", 4)):
        children = 2 * np.arange(count) + first
        attributes[f"nodes_{side}leafs"] = (is_leaf := children >= count).astype(int)
        attributes[f"nodes_{side}nodeids"] = np.where(is_leaf, children % leaves, children)
    return attributes


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_tree_ensemble(seed):
    random = np.random.default_rng(seed)
    x = random_rows(random, 3, TYPES[seed // 4 % 2])
    trees = indexed_forest(random, x.dtype) | {"aggregate_function": seed % 4}
    ours, theirs = (
        one_node("TreeEnsemble", x, version=5, post_transform=codes[seed % 4], **trees)
        for codes in ([0, 1, 2, 3], [0, 2, 1, 3])  # ONNX Runtime swaps SOFTMAX and LOGISTIC.
    )
    expected = single_threaded(theirs).run(None, {"x": x})
    assert_same(npu.InferenceSession(ours).run(None, {"x": x}), expected)


def chain(depth, mode="BRANCH_LEQ", shares_leaf=False):
    """One tree. Node 2n tests `x` against n, and if that is true ends at a leaf that weighs n."""
    numbers = np.arange(2 * depth + 1)
    is_leaf = (numbers % 2 == 1) | (numbers == 2 * depth)
    return {
        "nodes_treeids": 0 * numbers,
        "nodes_nodeids": numbers,
        "nodes_featureids": 0 * numbers,
        "nodes_modes": np.where(is_leaf, "LEAF", mode),
        "nodes_values": numbers / 2,
        "nodes_truenodeids": np.where(is_leaf, 0, 1 if shares_leaf else numbers + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, numbers + 2),
        "target_treeids": 0 * numbers[is_leaf],
        "target_nodeids": numbers[is_leaf],
        "target_ids": 0 * numbers[is_leaf],
        "target_weights": numbers[is_leaf] // 2 * 1.0,
        "n_targets": 1,
    }


def column(*values):
    return np.array(values, np.float32)[:, None]


def test_the_levels_of_a_deep_tree_are_a_loop(monkeypatch):
    monkeypatch.setattr(traversal, "MAX_UNROLLED_LEVELS", 4)
    x = column(-1, 3, 4, 5, 1024.5, 1999, 5000, np.nan)
    model = one_node("TreeEnsembleRegressor", x, **chain(2000))
    assert len(npu.compile(model).graph.nodes) < 200
    check(model, x)


def test_a_chain_of_equalities_is_one_search():
    x = column(-1, 0, 0.5, 17, 199, 200, np.nan)
    model = one_node("TreeEnsembleRegressor", x, **chain(200, "BRANCH_EQ", shares_leaf=True))
    assert len(npu.compile(model).graph.nodes) < 250
    assert check(model, x)[0].ravel().tolist() == [200, 0, 200, 0, 0, 200, 200]


def test_a_tree_that_is_only_a_leaf():
    x = column(1, 2)
    check(one_node("TreeEnsembleRegressor", x, **chain(0), base_values=[2.0]), x)


def test_many_targets_are_summed_in_chunks_of_trees(monkeypatch):
    monkeypatch.setattr(aggregation, "_CHUNK_WEIGHTS", 8)
    random = np.random.default_rng(0)
    x = random_rows(random, 3)
    trees = random_forest(random, "target", lambda _: dict(enumerate(random.random(4))))
    check(one_node("TreeEnsembleRegressor", x, n_targets=4, **trees), x)


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"precision": "fp16"}, None), ({"executor": "reference"}, None), ({}, [40, 3])],
)
def test_decisions_are_exact_in_every_kind_of_program(options, shape):
    random = np.random.default_rng(1)
    x = random_rows(random, 3)
    trees = random_forest(random, "target", lambda _: {0: random.normal()})
    check(one_node("TreeEnsembleRegressor", x, shape=shape, n_targets=1, **trees), x, **options)


def test_double_thresholds_are_not_rounded():
    x, tree = np.array([[0.1], [np.nextafter(0.1, 1)]]), chain(1)
    tree |= {"nodes_values": [], "nodes_values_as_tensor": tensor([0.1, 0, 0], np.float64)}
    assert check(one_node("TreeEnsembleRegressor", x, **tree), x)[0].tolist() == [[0], [1]]


def test_one_program_takes_any_batch_and_its_rows_are_independent():
    random = np.random.default_rng(2)
    x = random_rows(random, 3)
    trees = random_forest(random, "target", lambda _: {0: random.normal()}, depth=lambda n: n)
    model = one_node("TreeEnsembleRegressor", x, n_targets=1, **trees)
    assert keeps_rows_independent(npu.compile(model).graph)
    session, (whole,) = npu.InferenceSession(model), check(model, x)
    for rows in (0, 1, 7):
        np.testing.assert_array_equal(session.run(None, {"x": x[:rows]})[0], whole[:rows])


def test_too_few_features_at_run_time():
    tree = chain(1) | {"nodes_featureids": [2, 0, 0]}
    model = one_node("TreeEnsembleRegressor", column(0), shape=["rows", "features"], **tree)
    check(model, np.ones((2, 4), np.float32))
    with pytest.raises(InputError, match="index 2 is out of range"):
        npu.InferenceSession(model).run(None, {"x": np.ones((2, 2), np.float32)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_falsenodeids": [2, 0, 0, 0, 0]}, "make a cycle"),
        ({"nodes_truenodeids": [0, 0, 3, 0, 0]}, "make a cycle"),
        ({"nodes_truenodeids": [1, 0, 9, 0, 0]}, "nodes_truenodeids names node 9 of tree 0"),
        ({"target_treeids": [0, 0, -4]}, "target_nodeids names node 4 of tree -4"),
        ({"nodes_nodeids": [0, 1, 2, 3, 3]}, "tree 0 has two nodes 3"),
        ({"nodes_values": [0.5]}, "nodes_values must have 5 values, not 1"),
        ({"target_weights": [0.5]}, "target_weights must have 3 values, not 1"),
        ({"nodes_missing_value_tracks_true": [1]}, "tracks_true must have 5 values"),
        ({"base_values": [1.0, 2.0]}, "base_values must have 1 values"),
        ({"nodes_featureids": [-1] * 5}, "nodes_featureids has -1"),
        ({"nodes_featureids": [1] * 5}, "it tests feature 1, but its input is"),
        ({"target_ids": [0, 0, 1]}, "target_ids has 1"),
        ({"nodes_modes": ["BRANCH_ODD"] * 5}, 'unknown mode "BRANCH_ODD"'),
        ({"nodes_modes": []}, "it has no trees"),
        ({"n_targets": 2**40}, "train fewer or smaller trees"),
        ({"n_targets": 2**26}, "train fewer or smaller trees"),
        ({"post_transform": "SQUARE"}, "post_transform must be one of"),
    ],
)
def test_a_malformed_forest_is_rejected(change, message):
    with pytest.raises(ModelError, match=message):
        npu.compile(one_node("TreeEnsembleRegressor", column(0), **chain(2) | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tree_roots": [24]}, "tree_roots has 24"),
        ({"nodes_trueleafs": [0] * 24, "nodes_truenodeids": [3] * 24}, "make a cycle"),
        ({"nodes_falsenodeids": [9] * 24}, "nodes_falsenodeids has 9"),
        ({"nodes_modes": tensor([7] * 24, np.uint8)}, "nodes_modes has 7"),
        ({"nodes_modes": tensor([6] * 24, np.uint8)}, "membership_values must have 24 sets"),
        ({"aggregate_function": 4}, "aggregate_function must be from 0 to 3"),
    ],
)
def test_a_malformed_tree_ensemble_is_rejected(change, message):
    attributes = indexed_forest(np.random.default_rng(0), np.float32) | change
    with pytest.raises(ModelError, match=message):
        npu.compile(one_node("TreeEnsemble", np.ones((1, 3), np.float32), version=5, **attributes))


def test_a_tree_past_the_greatest_depth_is_rejected(monkeypatch):
    monkeypatch.setattr(forest, "MAX_TREE_DEPTH", 8)
    with pytest.raises(ModelError, match="over 8 levels; train it with a max_depth"):
        npu.compile(one_node("TreeEnsembleRegressor", column(0), **chain(9)))
