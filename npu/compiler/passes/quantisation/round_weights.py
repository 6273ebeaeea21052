"""Weight-only quantisation: rounds the matrices of a float model to INT8 or INT4, in blocks.

A block is 32 weights along the depth, with one FP16 scale, as in llama.cpp's Q8_0 and Q4_0.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npu.compiler.ir import lazy_ops
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.lazy import CHUNK_ELEMENTS, Box, Lazy, Tensor
from npu.compiler.ir.narrow import Coded, Narrow, narrow
from npu.compiler.ir.primitives import Constant, Contract
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import CodeType

BLOCK = 32


def round_weights(graph: Graph, weights: str) -> Graph:
    """contract(x, w: BF16)  ->  contract(x, w: UINT4 by 32 less 8 times FP16)

    An output matrix, whose product is one of the graph's outputs, gets 8 bits either way.
    """
    products = [x for x in graph.nodes if isinstance(x.op, Contract) and not x.op.batch_rank]
    bits = {x.inputs[1]: 4 if weights == "int4" else 8 for x in products}
    bits |= {x.inputs[1]: 8 for x in products if x in graph.outputs.values()}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node not in bits or node.value is None:
            return node.with_inputs(inputs)
        return replace(node, op=Constant(rounded(node.value, bits[node], node.origin), DType.FP32))

    return graph.rewrite(rule)


def rounded(matrix: Tensor, bits: int, origin: str) -> Narrow:
    depth, columns = matrix.shape
    top = 1 << bits - 1
    scales = np.empty((-(-depth // BLOCK), columns), np.float16)
    for across in _chunks(depth, columns):
        blocks = _blocks(matrix[slice(0, depth), across])
        high, low = blocks.max(1), blocks.min(1)
        with np.errstate(all="ignore"):
            scales[:, across] = np.where(high > -low, high, low) / -top
    if not np.isfinite(scales).all():
        raise ModelError(f"the weights of {quoted(origin)} are too large to quantise, or NaN")

    def compute(box: Box) -> Array:
        down, across = box
        first, last = down.start // BLOCK, -(-down.stop // BLOCK)
        blocks = _blocks(matrix[slice(first * BLOCK, min(last * BLOCK, depth)), across])
        own = scales[first:last, None, across].astype(np.float32)
        steps = np.rint(blocks / np.where(own == 0, 1, own)).clip(-top, top - 1).astype(np.int8)
        codes = (steps + 8 * (bits == 4)).view(np.uint8).reshape(-1, steps.shape[-1])
        return np.asarray(codes[down.start % BLOCK :][: down.stop - down.start])

    codes = Lazy(matrix.shape, np.dtype(np.uint8), matrix.strides, compute)
    scale = lazy_ops.converted(Lazy.of(scales), DType.FP32.numpy)
    kind = CodeType.UINT4 if bits == 4 else CodeType.INT8
    return narrow(Coded(kind, codes, (BLOCK, 1), scale, 8 * (bits == 4), quantises_rows=True))


def _chunks(depth: int, columns: int) -> Iterator[slice]:
    step = max(CHUNK_ELEMENTS // depth, 1)
    return (slice(start, min(start + step, columns)) for start in range(0, columns, step))


def _blocks(part: Array) -> Array:
    padded = np.pad(part.astype(np.float32), [(0, -len(part) % BLOCK), (0, 0)])
    return padded.reshape(-1, BLOCK, part.shape[1])
