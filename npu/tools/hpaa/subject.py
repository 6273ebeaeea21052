"""What an analysis judges: a model in FP16, a calibrated one, or one that is quantised already."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npu.compiler.from_onnx import optimised_graph
from npu.compiler.frontend.tensors import OnnxModel
from npu.compiler.ir.constants.narrow import Narrow, narrow
from npu.compiler.ir.custom_primitive import CustomOperator
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Constant
from npu.compiler.names import kept_in_fp32, node_operators
from npu.compiler.options import CompileOptions
from npu.compiler.passes.precision import round_to_fp16
from npu.compiler.passes.quantisation.quantise import Calibration, product_ranges, quantise_products
from npu.tools.hpaa.fake_quantisation import with_calibrated_products, with_float_activations
from npu.tools.hpaa.report import Feeds


@dataclass(frozen=True)
class Method:
    """With `int8` and no `calibration`, the model must be quantised already.

    The outputs are compared with those of `reference`, or else with the model's own in floats.
    """

    int8: bool = False
    calibration: Calibration | None = None
    fp16_sums: bool = False
    reference: OnnxModel | None = None


@dataclass(frozen=True)
class Subject:
    """`real` is the graph that a session would run, and `replayed` is its float counterpart."""

    real: Graph
    replayed: Graph
    kept: frozenset[Node] = frozenset()  # Of `replayed`, in an analysis of FP16.


def subject_of(
    source: OnnxModel,
    samples: Feeds,
    keep_fp32: Sequence[str],
    kernels: Sequence[CustomOperator],
    method: Method,
) -> Subject:
    shapes = {name: tensor.shape for name, tensor in samples.items()}
    options = CompileOptions("fp16", tuple(keep_fp32), shapes=shapes, kernels=tuple(kernels))
    model = source.proto
    graph = optimised_graph(source, options, [x for n in model.graph.node for x in n.output if x])
    graph = graph.rewrite(_in_memory)
    if not (method.int8 or method.reference):
        graph = graph.rewrite(_with_float_rows)
    kept = kept_in_fp32(model, graph, options)
    if not method.int8:
        return Subject(round_to_fp16(replace(graph, tensors={}), kept), graph, frozenset(kept))
    if method.calibration is None:
        floats = with_float_activations(graph, node_operators(model, graph))
        return Subject(replace(graph, tensors={}), floats.rewrite(_in_memory))
    ranges = product_ranges(graph, method.calibration, kept)
    real = quantise_products(graph, ranges)
    real = round_to_fp16(replace(real, tensors={}), kept_in_fp32(model, real, options))
    return Subject(real, with_calibrated_products(graph, ranges))


def _in_memory(node: Node, inputs: tuple[Node, ...]) -> Node:
    """Every replay reads its weights, so lazy ones are computed once, unless they are narrow."""
    if isinstance(node.op, Constant) and not isinstance(node.value, Narrow):
        return replace(node, op=replace(node.op, value=node.op.data))
    return node.with_inputs(inputs)


def _with_float_rows(node: Node, inputs: tuple[Node, ...]) -> Node:
    """The error of a model's own INT8 activations is not FP16's, and no kept node would mend it."""
    if isinstance(node.op, Constant) and isinstance(node.value, Narrow):
        weights = narrow(node.value.coded._replace(quantises_rows=False))
        return replace(node, op=replace(node.op, value=weights))
    return node.with_inputs(inputs)
