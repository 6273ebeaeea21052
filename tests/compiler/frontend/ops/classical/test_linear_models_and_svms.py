import numpy as np
import pytest
from onnx import helper

import npu
from npu.errors import ModelError
from tests.support.classical import TRANSFORMS, check, one_node
from tests.support.onnx_models import ModelBuilder, normal

X = normal(30, 4)
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(transform, targets):
    line = {"coefficients": normal(4 * targets, scale=0.03), "intercepts": [0.5] * targets}
    check(one_node("LinearRegressor", X, targets=targets, post_transform=transform, **line), X)


def test_softmax_zero_leaves_zeros_out():
    x = np.array([[0, 1, 2], [3, 0, 0]], np.float32)
    line = {"targets": 3, "coefficients": np.eye(3).ravel()}
    (y,) = check(one_node("LinearRegressor", x, post_transform="SOFTMAX_ZERO", **line), x)
    assert y[1].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("scores", "transform", "dtype"),
    [
        (1, "NONE", np.float32),
        (1, "LOGISTIC", np.float64),
        (1, "SOFTMAX", np.float32),
        (2, "LOGISTIC", np.int32),
        (3, "SOFTMAX", np.int64),
    ],
)
def test_linear_classifier(scores, transform, dtype):
    x, labels = (3 * X).astype(dtype), [7, 5, 9][: max(scores, 2)]
    line = {"coefficients": normal(4 * scores), "intercepts": normal(scores, seed=1)}
    check(
        one_node("LinearClassifier", x, classlabels_ints=labels, post_transform=transform, **line),
        x,
    )


def machine(kernel, counts):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": normal(4 * sum(counts), seed=1),
        "coefficients": normal(max(len(counts) - 1, 1) * sum(counts), seed=2),
        "rho": normal(max(len(counts) * (len(counts) - 1) // 2, 1), seed=3, scale=0.1),
    }


@pytest.mark.parametrize("kernel", KERNELS)
def test_svm_regressor(kernel):
    one_class = int(kernel == "SIGMOID")
    check(one_node("SVMRegressor", X, n_supports=5, one_class=one_class, **machine(kernel, [5])), X)


def test_the_rbf_kernel_is_accurate_far_from_the_origin():
    attributes = machine("RBF", [5])
    attributes["support_vectors"] += 1000
    check(one_node("SVMRegressor", X, n_supports=5, **attributes), X + 1000)


@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(
    ("kernel", "counts"),
    [("LINEAR", [2, 3]), ("POLY", [1, 2, 3]), ("RBF", [3, 0, 2, 4]), ("SIGMOID", [4, 1])],
)
def test_svm_classifier(kernel, counts, has_probabilities):
    attributes = machine(kernel, counts) | {"classlabels_ints": [7, 5, 9, 1][: len(counts)]}
    if has_probabilities:
        attributes |= {"prob_a": attributes["rho"] - 2, "prob_b": attributes["rho"]}
    check(one_node("SVMClassifier", X, vectors_per_class=counts, **attributes), X)


@pytest.mark.parametrize("classes", [2, 3])
def test_svm_classifier_without_support_vectors(classes):
    line = {"coefficients": normal(4 * classes), "rho": [0.1], "kernel_params": [0.0] * 3}
    check(one_node("SVMClassifier", X, classlabels_ints=[7, 5, 9][:classes], **line), X)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    m = ModelBuilder()
    x = m.input("x", ["rows", 4])
    model = m.build(m.CDist(x, normal(9, 4, seed=1), metric=metric, domain="com.microsoft"))
    model.graph.output[0].type.tensor_type.elem_type = 1
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    check(model, X)


SVC = machine("RBF", [2, 3]) | {"classlabels_ints": [0, 1], "vectors_per_class": [2, 3]}


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("LinearRegressor", {"coefficients": [1.0] * 5}, "it takes 5 features, but its input is"),
        ("LinearRegressor", {"coefficients": [1.0] * 4, "targets": 3}, "do not make 3 rows"),
        ("LinearRegressor", {"coefficients": [1.0] * 4, "targets": 0}, "do not make 0 rows"),
        ("LinearRegressor", {"coefficients": [1.0] * 4, "intercepts": [1.0] * 2}, "intercepts"),
        ("LinearClassifier", {"coefficients": [1.0] * 4}, "either classlabels_ints or"),
        ("SVMClassifier", SVC | {"vectors_per_class": [6, -1]}, "must not be negative"),
        ("SVMClassifier", SVC | {"vectors_per_class": [5]}, "vectors_per_class must have 2"),
        ("SVMClassifier", SVC | {"vectors_per_class": [2**62] * 2}, "support_vectors do not make"),
        ("SVMClassifier", SVC | {"rho": [0.0] * 2}, "rho must have 1 values"),
        ("SVMClassifier", SVC | {"prob_a": [1.0]}, "prob_b must have 1 values"),
        ("SVMClassifier", SVC | {"kernel_params": [1.0]}, "kernel_params must have 3 values"),
        ("SVMClassifier", SVC | {"classlabels_ints": np.arange(2000)}, "train a linear model"),
    ],
)
def test_malformed_attributes_are_rejected(op_type, attributes, message):
    with pytest.raises(ModelError, match=message):
        npu.compile(one_node(op_type, X, **attributes))
