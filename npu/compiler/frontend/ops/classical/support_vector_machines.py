"""Support vector machines in libsvm's form, and the distances that nearest neighbours need."""

from collections.abc import Sequence

import numpy as np

from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context, Strings, operator
from npu.compiler.frontend.ops.classical import scores
from npu.compiler.frontend.ops.classical.attributes import (
    check_length,
    float_rows,
    floats,
    integers,
    matrix,
)
from npu.compiler.frontend.ops.classical.linear_models import dot_products
from npu.compiler.ir.flow_builder import Iteration
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import Array, DType

# A one-vs-one classifier has a score for each pair of classes, and kernels for each class.
MAX_SVM_CLASSES = 1024
# These three are libsvm's. Its iteration stops so early that any other would give other results.
_LEAST_PROBABILITY, _TOLERANCE, _MAX_SWEEPS = 1e-7, 0.005, 100


def _squared_distances(b: Context, x: Node, columns: Node) -> Node:
    """(rows, features), (features, points) -> (rows, points)

    As a GEMM, |x|^2 - 2xy + |y|^2, it would lose the digits that tell near points apart.
    """
    gaps = b.sub(b.reshape(x, (*x.shape, 1)), columns)
    return b.squeeze(b.reduce("add", b.mul(gaps, gaps), [1]), [1])


@operator("com.microsoft.CDist")
def distances(b: Context, x: Node, points: Node) -> Node:
    if x.rank != 2 or points.rank != 2 or dims.differ(x.shape[1], points.shape[1]):
        raise ValueError(f"cannot measure distances between the rows of {x.type} and {points.type}")
    squares = _squared_distances(b, x, b.transpose(points, (1, 0)))
    is_squared = b.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean"
    return squares if is_squared else b.apply("sqrt", squares)


def _kernel_values(b: Context, x: Node, count: int) -> Node:
    """The kernel function of each row with each support vector."""
    kind = b.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    vectors, parameters = matrix(b, "support_vectors", count), floats(b, "kernel_params").tolist()
    check_length("kernel_params", len(parameters) or 3, 3)
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":
        rows, columns = float_rows(b, x, vectors.shape[1]), b.constant(vectors.T, DType.FP32)
        return b.apply("exp", b.mul(_squared_distances(b, rows, columns), -gamma))
    products = dot_products(b, x, vectors)
    if kind == "LINEAR":
        return products
    shifted = b.add(b.mul(products, gamma), offset)
    if kind == "SIGMOID":
        return b.apply("tanh", shifted)
    return b.call("Pow", shifted, b.constant(degree, DType.FP32))


def _weighted_sums(b: Context, kernels: Node, coefficients: Array) -> Node:
    """(rows, vectors), (sums, vectors) -> (rows, sums), in FP64: the terms nearly cancel."""
    rows = b.reshape(kernels, (kernels.shape[0], 1, kernels.shape[1]))
    terms = b.cast(b.mul(rows, b.constant(coefficients, DType.FP32)), DType.FP64)
    return b.squeeze(b.reduce("add", terms, [2]), [2])


def _linear_scores(b: Context, x: Node, count: int) -> Node:
    """Without support vectors, the coefficients are those of a linear model."""
    b.ignore("kernel_type", "kernel_params", "support_vectors", "prob_a", "prob_b")
    if not len(rho := floats(b, "rho")):
        raise ValueError("the attribute rho is missing")
    return b.add(dot_products(b, x, matrix(b, "coefficients", count)), rho[0])


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(b: Context, x: Node) -> Node:
    if count := b.attribute("n_supports", 0):
        y = _weighted_sums(b, _kernel_values(b, x, count), floats(b, "coefficients", count)[None])
        y = b.cast(b.add(y, floats(b, "rho", 1)[0]), DType.FP32)
    else:
        y = _linear_scores(b, x, 1)
    if b.attribute("one_class", 0):
        y = b.apply("select", b.apply("lt", 0, y), 1, b.constant(-1, DType.FP32))
    scores.post_transform(b)  # ONNX Runtime applies none.
    return y


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(b: Context, x: Node) -> list[Node | Strings]:
    labels, transform = scores.ClassLabels(b, "classlabels_ints"), scores.post_transform(b)
    classes = labels.count
    if not integers(b, "vectors_per_class").any():
        raw = _linear_scores(b, x, classes)
        return [labels.at(_linear_class(b, raw)), scores.transformed(b, raw, transform)]
    if not 2 <= classes <= MAX_SVM_CLASSES:
        raise ValueError(
            f"it has {classes} classes, and 2 to {MAX_SVM_CLASSES} are supported; "
            "train a linear model, which may have any number"
        )
    margins = _pair_margins(b, x, integers(b, "vectors_per_class", classes))
    first_wins = b.cast(b.apply("lt", 0, margins), DType.INT32)
    label = labels.of_best(b.squeeze(_votes(b, first_wins, classes), [1]))
    if len(floats(b, "prob_a")) or len(floats(b, "prob_b")):
        return [label, scores.transformed(b, _probabilities(b, margins, classes), transform)]
    if classes == 2:
        return [label, scores.for_both_classes(b, margins, transform, transform != "NONE")]
    return [label, scores.transformed(b, margins, transform)]


def _linear_class(b: Context, raw: Node) -> Node:
    """Of two classes, ONNX Runtime takes the second whenever either score is high enough."""
    best, peak = b.call("ArgMax", raw, axis=1), b.reduce("max", raw, [1])
    if raw.shape[1] != 2:
        return best
    are_positive = (floats(b, "coefficients") >= 0).all()
    is_high = b.apply("le", 0.5, peak) if are_positive else b.apply("lt", 0, peak)
    return b.apply("select", is_high, 1, best)


def _columns(b: Context, x: Node, numbers: Array) -> Node:
    return b.call("Gather", x, b.constant(numbers, DType.INT64), axis=1)


def _pair_margins(b: Context, x: Node, counts: Array) -> Node:
    """The decision function of each pair of classes: (0, 1), (0, 2) and so on.

    A class's support vectors have a coefficient for each other class, so a pair has two halves.
    """
    if counts.min() < 0:
        raise ValueError("vectors_per_class must not be negative")
    others, total = len(counts) - 1, sum(counts.tolist())
    kernels = _kernel_values(b, x, total)
    coefficients = floats(b, "coefficients", others * total).reshape(others, total)
    halves = []
    for end, count in zip(np.cumsum(counts).tolist(), counts.tolist(), strict=True):
        own = b.slice(kernels, 1, end - count, count)
        halves.append(_weighted_sums(b, own, coefficients[:, end - count : end]))
    joined, (first, second) = b.concat(halves, 1), np.triu_indices(len(counts), 1)
    sums = b.add(
        _columns(b, joined, first * others + second - 1),
        _columns(b, joined, second * others + first),
    )
    return b.cast(b.add(sums, b.constant(floats(b, "rho", len(first)), DType.FP64)), DType.FP32)


def _against_each(b: Context, of_first: Node, classes: int) -> Node:
    """From the first class's share of each pair, (rows, opponents, classes): each one's share."""
    first, second = np.triu_indices(classes, 1)
    pairs = np.zeros((classes, classes), np.int64)
    pairs[first, second] = pairs[second, first] = range(len(first))
    shares, numbers = _columns(b, of_first, pairs), counting(b, classes, DType.INT32)
    opponents = b.reshape(numbers, (classes, 1))
    own = b.apply("select", b.apply("lt", numbers, opponents), shares, b.sub(1, shares))
    return b.apply("select", b.apply("eq", numbers, opponents), 0, own)


def _votes(b: Context, first_wins: Node, classes: int) -> Node:
    return b.reduce("add", _against_each(b, first_wins, classes), [1])


def _probabilities(b: Context, margins: Node, classes: int) -> Node:
    """Platt scaling of each pair, then pairwise coupling (Wu, Lin and Weng's second method)."""
    pairs = classes * (classes - 1) // 2
    slope, offset = (b.constant(floats(b, x, pairs), DType.FP32) for x in ("prob_a", "prob_b"))
    odds = b.call("Sigmoid", b.apply("neg", b.add(b.mul(margins, slope), offset)))
    odds = b.apply("min", b.apply("max", odds, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
    wins = _against_each(b, odds, classes)
    losses, numbers = b.transpose(wins, (0, 2, 1)), counting(b, classes, DType.INT32)
    on_diagonal = b.apply("eq", numbers, b.reshape(numbers, (classes, 1)))
    diagonal = b.reduce("add", b.mul(losses, losses), [1])
    q = b.apply("select", on_diagonal, diagonal, b.apply("neg", b.mul(wins, losses)))
    return _minimise(b, q, classes)


def _minimise(b: Context, q: Node, classes: int) -> Node:
    """The distribution p with the least p'Qp, by coordinate descent. Each row stops by itself."""

    def times_q(p: Node) -> Node:
        return b.squeeze(b.reduce("add", b.mul(q, b.reshape(p, (*p.shape, 1))), [1]), [1])

    def gradient(p: Node, qp: Node) -> Node:
        """Qp - p'Qp, which is zero at the minimum."""
        return b.sub(qp, b.reduce("add", b.mul(p, qp), [1]))

    def is_unsettled(p: Node) -> Node:
        error = b.reduce("max", b.apply("abs", gradient(p, times_q(p))), [1])
        return b.apply("le", _TOLERANCE / classes, error)

    def sweep(_: Node, state: Sequence[Node], __: Sequence[Node]) -> Iteration:
        p, qp = state[0], times_q(state[0])
        for number in range(classes):
            row = b.squeeze(b.slice(q, 1, number, 1), [1])
            step = b.div(b.slice(gradient(p, qp), 1, number, 1), b.slice(row, 1, number, 1))
            is_own = b.apply("eq", counting(b, classes, DType.INT32), number)
            p = b.div(b.apply("select", is_own, b.sub(p, step), p), b.sub(1, step))
            qp = b.div(b.sub(qp, b.mul(step, row)), b.sub(1, step))
        p = b.apply("select", is_unsettled(state[0]), p, state[0])
        return Iteration([p], (), b.reduce("max", is_unsettled(p), [0]))

    uniform = b.broadcast(b.constant(1 / classes, DType.FP32), q.shape[:2])
    return b.loop(b.sizes(_MAX_SWEEPS), [uniform], sweep)[0][0]
