"""Matrix products that accumulate in FP16, as in the vendor's simulator.

Each product is rounded to FP16. Even and odd depths go into two FP16 sums, which are added last.
The emulated MME accumulates in FP32, so these run on the VME, as a chain of rank-1 updates.
"""

import math

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Input
from npu.compiler.passes.pack_weights import pool_constants
from npu.hardware.access.holder import HeldCluster
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import Array, DType
from npu.runtime.execution.load_target import TransientModel

# Pairs of depths. A longer chain takes fewer launches, and longer to compile for each shape.
_PAIRS_IN_A_LAUNCH = 16


def in_fp16(value: Array) -> Array:
    with np.errstate(over="ignore"):
        return value.astype(np.float16).astype(value.dtype)


class Fp16Sums:
    def __init__(self, cluster: HeldCluster) -> None:
        self._cluster = cluster
        self._model = TransientModel(CompiledModel(*pool_constants(_updates()), "fp32"))

    def product(self, op: Contract, left: Array, right: Array) -> Array:
        """`right` is not packed. Both operands are rounded to FP16 first."""
        *batch, depth, columns = right.shape
        shape = (*left.shape[: left.ndim - op.depth_rank], columns)
        if not (left.size and right.size):
            return np.zeros(shape, np.float32)
        matrices = math.prod(batch)
        lefts = _by_launch(left.reshape(matrices, -1, depth).transpose(2, 0, 1))
        rights = _by_launch(right.reshape(matrices, depth, columns).transpose(1, 0, 2))
        sums = np.zeros((2 * matrices, lefts.shape[-1], columns), np.float32)
        with self._model.loaded_on(self._cluster) as model:
            for a, b in zip(lefts, rights, strict=True):
                feeds = {"sums": sums, "left": a[..., None], "right": b[..., None, :]}
                sums = model.run(feeds)["sums"]
        with np.errstate(invalid="ignore"):
            return in_fp16(sums[:matrices] + sums[matrices:]).reshape(shape)


def _by_launch(operand: Array) -> Array:
    """(depth, matrices, length) -> (launches, pairs, 2 * matrices, length), padded with zeros."""
    depth, matrices, length = operand.shape
    padded = np.pad(in_fp16(operand), [(0, -depth % (2 * _PAIRS_IN_A_LAUNCH)), (0, 0), (0, 0)])
    return padded.reshape(-1, _PAIRS_IN_A_LAUNCH, 2 * matrices, length)


def _updates() -> Graph:
    """One launch. FP32 has over twice FP16's digits, so rounding twice gives FP16's own result."""
    b = Builder("")

    def given(name: str, *shape: Dim) -> Node:
        return Node.make(Input(name, DType.FP32, shape))

    def rounded(x: Node) -> Node:
        return b.cast(b.cast(x, DType.FP16), DType.FP32)

    matrices, rows, columns = map(dims.symbol, ("matrices", "rows", "columns"))
    sums = start = given("sums", matrices, rows, columns)
    left = given("left", _PAIRS_IN_A_LAUNCH, matrices, rows, 1)
    right = given("right", _PAIRS_IN_A_LAUNCH, matrices, 1, columns)
    for pair in range(_PAIRS_IN_A_LAUNCH):
        column, row = (b.squeeze(b.slice(x, 0, pair, 1), [0]) for x in (left, right))
        sums = rounded(b.add(sums, rounded(b.mul(column, row))))
    return Graph((start, left, right), {"sums": sums})
