"""A classifier's labels, and the function that makes scores of its logits, as in transformers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input
from npu.compiler.passes.pack_weights import pool_constants
from npu.errors import ModelError, quoted
from npu.isa import dims
from npu.isa.dtypes import DType


def sigmoid(b: Builder, x: Node) -> Node:
    return b.div(1, b.add(b.apply("exp", b.apply("neg", x)), 1))


def softmax(b: Builder, x: Node) -> Node:
    powers = b.apply("exp", b.sub(x, b.reduce("max", x, [1])))
    return b.div(powers, b.reduce("add", powers, [1]))


SCORES: dict[str, Callable[[Builder, Node], Node]] = {
    "raw": lambda _, x: x,
    "softmax": softmax,
    "sigmoid": sigmoid,
}


class Logits(NamedTuple):
    output: str
    labels: tuple[str, ...]


def logits_of(graph: Graph, id2label: Mapping[str, object] | None) -> Logits:
    output = "logits" if "logits" in graph.outputs else next(iter(graph.outputs))
    shape, named = graph.outputs[output].shape, id2label or {}
    if len(shape) != 2 or not isinstance(count := shape[1], int):
        raise ModelError(f"output {quoted(output)} must be [batch, labels]")
    return Logits(output, tuple(str(named.get(str(n), f"LABEL_{n}")) for n in range(count)))


def activation_for(problem_type: str | None, label_count: int) -> str:
    """The one of SCORES that transformers' pipelines choose."""
    if problem_type == "regression":
        return "raw"
    is_multi_label = problem_type == "multi_label_classification"
    return "sigmoid" if label_count == 1 or is_multi_label else "softmax"


def scores_model(dtype: DType, label_count: int) -> CompiledModel:
    """From `logits` of this type to each of SCORES."""
    b = Builder("scores")
    logits = b.emit(Input("logits", dtype, (dims.symbol("batch"), label_count)))
    outputs = {name: each(b, b.cast(logits, DType.FP32)) for name, each in SCORES.items()}
    return CompiledModel(*pool_constants(Graph((logits,), outputs)), "fp32")
