"""Expands the `Dequantize` nodes that no integer GEMM has absorbed."""

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants.narrow import coded_values, scaled
from npu.compiler.ir.control import Branch, Loop
from npu.compiler.ir.folding import MAX_GROWTH_ELEMENTS, fold, literal
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Dequantize
from npu.compiler.ir.quantised import Quantised, centred
from npu.compiler.passes.quantisation.narrow_tables import gather_codes
from npu.isa.dtypes import DType


def expand_dequantisations(graph: Graph) -> Graph:
    """dequantize(x, zero, scale)  ->  mul(sub(x, zero), scale)

    One of large constants becomes a narrow constant instead, which keeps its codes.
    """
    return gather_codes(graph.rewrite(_expand) if graph.has(Dequantize) else graph)


def _expand(node: Node, inputs: tuple[Node, ...]) -> Node:
    if isinstance(node.op, Branch | Loop):
        # A body needs no constant captured, and that use would have it stored as floats too.
        start = len(inputs) - len(node.op.parts(inputs).captured)
        inputs = (*inputs[:start], *(each for each in inputs[start:] if each.value is None))
    if (x := Quantised.of(node.with_inputs(inputs))) is None:
        return node if inputs == node.inputs else fold(node.with_inputs(inputs))
    b = Builder(node.origin)
    if x.scale is None:
        result = centred(b, x)
    else:
        result = _narrow(x, node.origin) or b.mul(b.cast(centred(b, x), DType.FP32), x.scale)
    # Broadcasting may give a dynamic axis a scale's length, which its readers have not agreed to.
    return b.reshape(result, node.shape)


def _narrow(x: Quantised, origin: str) -> Node | None:
    values, zero, scale = (None if each is None else each.value for each in x)
    if values is None or zero is None or scale is None or values.size <= MAX_GROWTH_ELEMENTS:
        return None
    if (coded := coded_values(values)) is None:
        return None
    axes = zip(values.shape, zero.shape, scale.shape, strict=True)
    blocks = tuple(size if max(lengths) == 1 else 1 for size, *lengths in axes)
    return literal(scaled(coded, blocks, scale, zero), DType.FP32, origin)
