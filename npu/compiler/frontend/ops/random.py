"""Random tensors, from a counter-based generator, so that the number of threads does not matter.

A node with a `seed` gives the same tensor in every run. Any other gets a new seed from the host.
"""

import math

import numpy as np

from npu.compiler.frontend.context import Context, operator
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.control import Draw
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Iota
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.dtypes import DType

# SplitMix64 (Steele, Lea and Flood, 2014): its step, and the shift and factor of each round.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_DIGITS = 24  # As many as an FP32 holds.


@operator("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def random_tensor(b: Context, like: Node | None = None) -> Node:
    shape = like.shape if like else tuple(b.required("shape"))
    code = b.attribute("dtype")
    dtype = element_type(code) if code else b.model_type(like, 0) if like else DType.FP32
    first, second = _uniform_pair(b, shape)
    if b.op_type.startswith("RandomUniform"):
        low, high = b.attribute("low", 0.0), b.attribute("high", 1.0)
        return b.convert(b.add(b.mul(first, high - low), low), dtype)
    radius = b.apply("sqrt", b.mul(b.apply("log", b.sub(1, first)), -2))
    normal = b.mul(radius, b.apply("cos", b.mul(second, 2 * math.pi)))  # Box-Muller transform.
    scale, mean = b.attribute("scale", 1.0), b.attribute("mean", 0.0)
    return b.convert(b.add(b.mul(normal, scale), mean), dtype)


def _uniform_pair(b: Context, shape: Dims) -> list[Node]:
    """Two independent tensors of doubles in [0, 1)."""
    if (given := b.attribute("seed")) is None:
        seed = b.emit(Draw(b.unique_name()))
    else:
        seed = b.constant(np.float64(given).view(np.uint64), DType.UINT64)
    positions = b.cast(b.reshape(b.emit(Iota(dims.product(shape))), shape), DType.UINT64)
    bits = b.add(b.mul(b.add(positions, 1), _STEP), seed)
    for shift, factor in _ROUNDS:
        bits = b.mul(b.apply("xor", bits, b.div(bits, 2**shift)), factor)
    halves = b.div(bits, 2 ** (64 - _DIGITS)), b.apply("and", bits, 2**_DIGITS - 1)
    return [b.mul(b.cast(each, DType.FP64), 2.0**-_DIGITS) for each in halves]
