"""Linear regression and classification."""

from npu.compiler.frontend.common.algebra import contract
from npu.compiler.frontend.context import Context, Strings, operator
from npu.compiler.frontend.ops.classical import scores
from npu.compiler.frontend.ops.classical.attributes import check_length, float_rows, floats, matrix
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import Array, DType


def dot_products(b: Context, x: Node, vectors: Array) -> Node:
    """Of each row of `x` with each of `vectors`."""
    return contract(b, float_rows(b, x, vectors.shape[1]), b.constant(vectors.T, DType.FP32), 0)


def _raw_scores(b: Context, x: Node, count: int) -> Node:
    products = dot_products(b, x, matrix(b, "coefficients", count))
    if not len(intercepts := floats(b, "intercepts")):
        return products
    check_length("intercepts", len(intercepts), count)
    return b.add(products, b.constant(intercepts, DType.FP32))


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(b: Context, x: Node) -> Node:
    raw = _raw_scores(b, x, b.attribute("targets", 1))
    return scores.transformed(b, raw, scores.post_transform(b))


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(b: Context, x: Node) -> list[Node | Strings]:
    b.ignore("multi_class")  # It tells how the model was trained.
    labels, transform = scores.ClassLabels(b, "classlabels_ints"), scores.post_transform(b)
    classes = labels.count
    if classes == 2 and len(floats(b, "intercepts")) == 1:
        score = _raw_scores(b, x, 1)
        both = scores.for_both_classes(b, score, transform, is_probability=True)
        return [labels.of_binary(score, 0), both]
    raw = _raw_scores(b, x, classes)
    return [labels.of_best(raw), scores.transformed(b, raw, transform)]
