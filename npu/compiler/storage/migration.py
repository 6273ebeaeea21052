"""Upgrades the graph of a .stcm file of format 1."""

from dataclasses import replace

from npu.compiler.analysis.sensitivity import copied_operands, is_product, upstream
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Elementwise
from npu.compiler.passes.precision import round_to_fp16
from npu.isa.dtypes import DType


def from_version_1(graph: Graph, is_calibrated: bool) -> Graph:
    """In format 1, `half` meant that a tensor may be rounded, and the scheduler chose which were.

    The precision pass now chooses among those tensors. The weights stay as they are. A calibrated
    model quantised its activations with plain casts, which become `saturate`.
    """
    operands = (x.inputs[0] for x in graph.nodes if is_calibrated and is_product(x))
    casts = {x for x in upstream(operands, copied_operands) if x.function == "cast"}
    kept: set[Node] = set()
    cleared: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        quantises = node in casts and (inputs[0].dtype, node.dtype) == (DType.FP32, DType.UINT8)
        op = Elementwise("saturate", node.dtype) if quantises else node.op
        new = cleared[node] = replace(node, op=op, inputs=inputs, half=False)
        if node.dtype is DType.FP32 and not node.half and not _is_fp16_constant(node):
            kept.add(new)
        return new

    plain = graph.rewrite(rule)
    # An output loses its `half` too, which `rewrite` alone would restore with a cast.
    plain = replace(plain, outputs={name: cleared[x] for name, x in graph.outputs.items()})
    return round_to_fp16(plain, kept) if any(node.half for node in graph.nodes) else plain


def _is_fp16_constant(node: Node) -> bool:
    return node.data is not None and DType.of(node.data) is DType.FP16
