"""Mixed precision: chooses the FP32 tensors that are rounded to FP16. Arithmetic stays FP32.

Only weights, and the operands and results of matrix products, are rounded. The choice is made once
for all shapes, and a rounded tensor always ends its fusion, so every consumer gets the same value.
An activation that overflows FP16 is detected when it is stored.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

import numpy as np

from npu.compiler.analysis.fusion import Fusion, find_fusions
from npu.compiler.analysis.sensitivity import (
    ROUNDING_FUNCTIONS,
    Sensitivity,
    copied_operands,
    is_copy,
    is_product,
    upstream,
)
from npu.compiler.ir.constants.lazy import chunks, sample
from npu.compiler.ir.constants.lazy_ops import converted
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph, Node, under_views
from npu.compiler.ir.primitives import Constant, Contract, Gather
from npu.compiler.passes.quantisation.narrow_weights import narrow_weights
from npu.isa.dtypes import Array, DType

_FP16 = np.finfo(np.float16)
# FP16 holds every integer up to this, and no fractions above half of it.
_MAX_EXACT_INTEGER = 2048
# A smaller table is more likely means or anchors than an embedding, and would save little.
_EMBEDDING_ELEMENTS = 1 << 16


def narrow_exact_weights(graph: Graph) -> Graph:
    """contract(x, w: FP32 [0.5, 3])  ->  contract(x, w: FP16 [0.5, 3]), which loses nothing"""
    of_kernels = {x for node in graph.nodes if isinstance(node.op, Custom) for x in node.inputs}
    weights = (_product_operands(graph) | _embeddings(graph)) - of_kernels
    exact = set(filter(is_exact_in_fp16, weights.difference(narrow_weights(graph))))
    return graph.rewrite(lambda x, inputs: _narrowed(x) if x in exact else x.with_inputs(inputs))


def round_to_fp16(graph: Graph, kept: Collection[Node]) -> Graph:
    """p = softmax(contract(q, k) + mask); y = contract(p, w)
    ->  q, k, contract(q, k), p and w are FP16; the mask, the sum and y stay FP32

    The `kept` nodes stay FP32. A copy is FP16 only if all that it copies is, so it never rounds.
    """
    sensitivity, fusions = Sensitivity(graph), find_fusions(graph)
    exact = sensitivity.must_be_exact().union(kept, _integer_valued(graph))
    no_winograd = sensitivity.must_avoid_winograd().union(kept)
    product_operands, before_products = _product_operands(graph), sensitivity.before_products()
    weights = product_operands | (_embeddings(graph) & before_products)
    weights -= narrow_weights(graph).keys()
    magnitude, is_exact = cache(_magnitude), cache(is_exact_in_fp16)
    rounded = {x for x in weights - exact if _survives_rounding(x, magnitude)}

    def is_fp16(node: Node) -> bool:
        return node in rounded or is_exact(under_views(node))

    def keeps_its_range(fusion: Fusion, limit: float) -> bool:
        """Whether no constant can push its result out of range. A normalisation bounds its own."""
        if fusion.rows or (fusion.contraction and fusion.contraction.dtype is DType.INT32):
            return True
        nodes = [*fusion.steps, *filter(None, [fusion.contraction])]
        return all(
            _is_within(size, limit) or (size > limit and node.function in ("min", "max"))
            for node in nodes
            for size in map(magnitude, map(under_views, node.inputs))
        )

    def is_product_result(node: Node, fusion: Fusion) -> bool:
        """A GEMM's result whose epilogue adds nothing more precise, like a mask or a residual."""
        if not fusion.contraction or node not in before_products:
            return False
        others = (x for x in fusion.operands if under_views(x).value is None and set(x.shape) - {1})
        lossless = ("b", *("iu" if fusion.contraction.dtype is DType.INT32 else ""))
        alike = all(x in rounded or x.dtype.kind in lossless for x in others)
        return alike and keeps_its_range(fusion, _MAX_EXACT_INTEGER)

    def is_rounded(node: Node) -> bool:
        if node.dtype is not DType.FP32 or node in exact:
            return False
        if is_copy(node):
            return all(map(is_fp16, copied_operands(node)))
        if (fusion := fusions.get(node)) is None:
            return False
        is_operand = node in product_operands and keeps_its_range(fusion, float(_FP16.max))
        return is_operand or is_product_result(node, fusion)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if node.value is not None:
            return _narrowed(node) if node in rounded else node
        if half := is_rounded(node):
            rounded.add(node)
        if isinstance(op, Contract) and node not in no_winograd and all(map(is_fp16, node.inputs)):
            op = replace(op, approximate=True)
        return replace(node, op=op, inputs=inputs, half=half)

    return graph.rewrite(rule)


def _product_operands(graph: Graph) -> set[Node]:
    """The operands of products, and what they are copies of."""
    operands = (x for node in graph.nodes if is_product(node) for x in node.inputs)
    return upstream(operands, copied_operands)


def _embeddings(graph: Graph) -> set[Node]:
    tables = (under_views(node.inputs[0]) for node in graph.nodes if isinstance(node.op, Gather))
    return {x for x in tables if x.value is not None and x.value.size >= _EMBEDDING_ELEMENTS}


def _integer_valued(graph: Graph) -> set[Node]:
    """Floats that hold counts or positions, and what constants alone make of them."""
    found: set[Node] = set()
    for node in graph.nodes:
        variables = [x for x in node.inputs if under_views(x).value is None]
        if node.function == "cast" and node.inputs[0].dtype.size_bytes > 1:
            is_integer = node.inputs[0].dtype.kind in "iu" and not _is_integer_sum(node.inputs[0])
        elif node.function in ("add", "sub", "mul", "div", "neg", "max", "min") or is_copy(node):
            is_integer = bool(variables) and found.issuperset(variables)
        else:
            is_integer = node.function in ROUNDING_FUNCTIONS
        if is_integer:
            found.add(node)
    return found


def _is_integer_sum(node: Node) -> bool:
    """An 8-bit GEMM's accumulator after zero-point correction, which is about to be scaled."""
    while node.function in ("add", "sub") or (is_copy(node) and node.inputs):
        node = node.inputs[0]
    return is_product(node)


def _magnitude(node: Node) -> float:
    """The largest finite magnitude in an FP32 constant. Any other tensor counts as zero."""
    if (value := node.value) is None or value.dtype != np.float32:
        return 0
    return max(map(_largest_finite, chunks(value)))


def _largest_finite(data: Array) -> float:
    sizes = np.abs(data)
    largest = sizes.max(initial=0)  # With `where`, this takes several times as long.
    return float(largest if np.isfinite(largest) else sizes.max(initial=0, where=np.isfinite(data)))


def _is_within(magnitude: float, limit: float) -> bool:
    return magnitude == 0 or float(_FP16.smallest_normal) <= magnitude <= limit


def _survives_rounding(node: Node, magnitude: Callable[[Node], float]) -> bool:
    """Whether it is a constant in FP16's range, and not one of large integers."""
    if (value := node.value) is None or node.dtype is not DType.FP32 or not set(node.shape) - {1}:
        return False
    size = magnitude(node)
    whole_numbers = (np.array_equal(each, np.rint(each)) for each in chunks(value))
    are_integers = size > _MAX_EXACT_INTEGER and all(whole_numbers)
    return _is_within(size, float(_FP16.max)) and not are_integers


def is_exact_in_fp16(node: Node) -> bool:
    """Whether it is an FP32 constant that loses nothing in FP16."""
    if (value := node.value) is None or node.dtype is not DType.FP32:
        return False
    if value.dtype == np.float16:
        return True
    # Nearly all inexact weights show it in their first few elements.
    return _round_trips(sample(value)) and all(map(_round_trips, chunks(value)))


def _round_trips(data: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(data.astype(np.float16), data)


def _narrowed(constant: Node) -> Node:
    assert constant.value is not None
    if constant.value.dtype == np.float16:
        return constant
    value = converted(constant.value, DType.FP16.numpy)
    return replace(constant, op=Constant(value, constant.dtype))
