"""Decision trees, random forests and gradient-boosted trees."""

import math
from dataclasses import replace

import numpy as np

from npu.compiler.frontend.context import Context, Strings, operator
from npu.compiler.frontend.ops.classical import scores
from npu.compiler.frontend.ops.classical.attributes import check_length, floats
from npu.compiler.frontend.ops.classical.trees.aggregation import Leaves
from npu.compiler.frontend.ops.classical.trees.forest import read_indexed, read_named
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import Array, DType

# In the order of TreeEnsemble's codes.
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


def _aggregated(b: Context, leaves: Leaves, aggregate: str) -> Node:
    found = leaves.scores(_AGGREGATES[aggregate])
    return b.div(found, leaves.tree_count) if aggregate == "AVERAGE" else found


def _plus(b: Context, raw: Node, base: Array) -> Node:
    return b.add(raw, b.constant(base, raw.dtype)) if len(base) else raw


def _coded(b: Context, name: str, default: int, choices: tuple[str, ...]) -> str:
    if (code := b.attribute(name, default)) not in range(len(choices)):
        raise ValueError(f"{name} must be from 0 to {len(choices) - 1}")
    return str(choices[code])


@operator("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(b: Context, x: Node) -> Node:
    aggregate = _coded(b, "aggregate_function", 1, tuple(_AGGREGATES))
    raw = _aggregated(b, Leaves(b, x, read_indexed(b)), aggregate)
    return scores.transformed(b, raw, _coded(b, "post_transform", 0, scores.TRANSFORMS))


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(b: Context, x: Node) -> Node:
    aggregate = b.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    targets, base = b.required("n_targets"), floats(b, "base_values")
    check_length("base_values", len(base) or targets, targets)
    raw = _plus(b, _aggregated(b, Leaves(b, x, read_named(b, "target", targets)), aggregate), base)
    return scores.transformed(b, b.cast(raw, DType.FP32), scores.post_transform(b))


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classifier(b: Context, x: Node) -> list[Node | Strings]:
    labels, transform = scores.ClassLabels(b, "classlabels_int64s"), scores.post_transform(b)
    classes, base = labels.count, floats(b, "base_values")
    forest = read_named(b, "class", classes)
    # Votes often tie, and then the rounding of their sums picks the label.
    are_votes = bool(np.all(forest.weights.values >= 0))
    # A binary classifier has weights for one class only, and they score the second.
    weighted, threshold = np.unique(forest.weights.targets).tolist(), 0.5 if are_votes else 0
    if classes == 2 and weighted == [0] and len(base) < 2:
        forest = replace(forest, weights=replace(forest.weights, target_count=1))
        raw = _plus(b, Leaves(b, x, forest).scores("add", are_votes), base)
        both = scores.for_both_classes(b, b.cast(raw, DType.FP32), transform, are_votes)
        return [labels.of_binary(raw, threshold), both]
    check_length("base_values", len(base) or classes, classes)
    leaves = Leaves(b, x, forest)
    raw = _plus(b, leaves.scores("add", are_votes), base)
    found = scores.transformed(b, b.cast(raw, DType.FP32), transform)
    if classes == 2 and len(weighted) == 1:
        score = b.slice(raw, 1, weighted[0], 1)
        return [labels.of_binary(score, threshold), found]
    if not len(base) and (are_weighted := leaves.are_weighted()):
        raw = b.apply("select", are_weighted, raw, -math.inf)
    return [labels.of_best(raw), found]
