"""From a model's raw scores, (rows, classes), to its outputs: post-transforms and labels."""

import math

from npu.compiler.frontend.common.indices import rows_at
from npu.compiler.frontend.context import Context, Strings
from npu.compiler.frontend.ops.classical.attributes import integers
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType

# In the order of TreeEnsemble's codes.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
# SOFTMAX_ZERO takes a score up to this size for zero.
_NEGLIGIBLE = 1e-7
_WINITZKI_CONSTANT = 0.147


def post_transform(b: Context) -> str:
    return b.choice("post_transform", *TRANSFORMS)


def transformed(b: Context, scores: Node, transform: str) -> Node:
    """As in ONNX Runtime, only PROBIT applies to a single column."""
    if transform == "PROBIT":
        return _probit(b, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return b.call("Sigmoid", scores)
    if transform == "SOFTMAX":
        return b.call("Softmax", scores)
    peak = b.reduce("max", scores, [1])
    is_zero = b.apply("le", b.apply("abs", scores), _NEGLIGIBLE)
    powers = b.apply("exp", b.sub(b.apply("select", is_zero, 0, scores), peak))
    powers = b.apply("select", is_zero, b.mul(scores, powers), powers)
    return b.div(powers, b.reduce("add", powers, [1]))


def _probit(b: Context, p: Node) -> Node:
    """By Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    x = b.sub(b.mul(p, 2), 1)
    log = b.apply("log", b.mul(b.sub(1, x), b.add(x, 1)))
    middle = b.add(b.mul(log, 0.5), 2 / (math.pi * _WINITZKI_CONSTANT))
    root = b.apply("sqrt", b.sub(b.mul(middle, middle), b.mul(log, 1 / _WINITZKI_CONSTANT)))
    size = b.mul(b.apply("sqrt", b.sub(root, middle)), math.sqrt(2))
    return b.apply("select", b.apply("lt", x, 0), b.apply("neg", size), size)


def for_both_classes(b: Context, score: Node, transform: str, is_probability: bool) -> Node:
    """A binary classifier's one score as two: (1 - p, p), or for a margin (-s, s).

    As in ONNX Runtime, the softmaxes do not apply.
    """
    if transform == "PROBIT" or (is_probability and transform != "LOGISTIC"):
        both = b.concat([b.sub(1, score), score], 1)
    else:
        both = b.mul(score, b.constant([-1, 1], score.dtype))
    return both if transform.startswith("SOFTMAX") else transformed(b, both, transform)


class ClassLabels:
    """A classifier's labels: integers in the attribute of this name, or strings."""

    def __init__(self, b: Context, integers_name: str) -> None:
        numbers, texts = integers(b, integers_name), b.attribute("classlabels_strings", [])
        if bool(len(numbers)) == bool(texts):
            raise ValueError(f"it needs either {integers_name} or classlabels_strings")
        self.count = len(texts) or len(numbers)
        self._b, self._are_strings = b, bool(texts)
        self._table = b.strings(texts) if texts else b.constant(numbers, DType.INT64)

    def at(self, classes: Node) -> Node | Strings:
        """The label of each row's class, which is in a column."""
        found = rows_at(self._b, self._table, self._b.squeeze(classes, [1]))
        return Strings(found) if self._are_strings else found

    def of_best(self, scores: Node) -> Node | Strings:
        """Of classes that tie, the first wins."""
        return self.at(self._b.call("ArgMax", scores, axis=1))

    def of_binary(self, score: Node, threshold: float) -> Node | Strings:
        """The second label if the score is above the threshold."""
        return self.at(self._b.cast(self._b.apply("lt", threshold, score), DType.INT32))
