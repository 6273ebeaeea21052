"""Models with random weights of 2 to 16 bits, in each form that exporters write."""

import ml_dtypes
import numpy as np
from onnx import TensorProto

from tests.support import contrib_operators
from tests.support.onnx_models import ModelBuilder, normal

MICROSOFT = {"domain": "com.microsoft"}


def built(m, *outputs):
    model = contrib_operators.built(m, *outputs)
    model.ir_version = 11
    return model


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def scales(*shape, dtype=np.float32, size=0.01):
    return (size * np.random.default_rng(1).uniform(0.5, 1.5, shape)).astype(dtype)


def n_bits(m, x, depth, columns, bits=4, block=32, zeros=None, dtype=np.float32, **more):
    """`zeros` is None, "packed" or "float". `more` may have `groups`, `bias` and attributes."""
    count = -(-depth // block)
    points = ""
    if zeros == "packed":
        points = random_bytes(columns, -(-count * bits // 8), seed=2)
    elif zeros:
        points = (normal(columns, count) + 2 ** (bits - 1)).astype(dtype)
    weights = random_bytes(columns, count, block * bits // 8, seed=more.pop("seed", 0))
    steps = scales(columns, count, dtype=dtype, size=0.2 / 2**bits)
    optional = points, more.pop("groups", ""), more.pop("bias", "")
    form = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return m.MatMulNBits(x, weights, steps, *optional, **form, **more, **MICROSOFT)


def bnb4(m, x, depth, columns, kind=1, block=64, **more):
    size = depth * columns
    operands = random_bytes(-(-size // 2)), scales(-(-size // block), size=0.1)
    form = {"K": depth, "N": columns, "block_size": block, "quant_type": kind}
    return m.MatMulBnb4(x, *operands, **form, **more, **MICROSOFT)


def random_codes(shape, dtype, seed=0):
    """All the finite values of a type are about equally likely."""
    if np.dtype(dtype).name.startswith(("int", "uint")):
        limits = ml_dtypes.iinfo(dtype)
        values = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape)
        return values.astype(dtype)
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    return np.random.default_rng(seed).choice(every[abs(every.astype(np.float32)) < 1000], shape)


def dequantised(m, shape, dtype, axis=None, block=0, has_zero=False):
    """A DequantizeLinear of constants: per tensor with no `axis`, and per block with a `block`."""
    grid, attributes = (), {}
    if axis is not None:
        grid, attributes = (shape[axis],), {"axis": axis}
    if block:
        grid = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
        attributes["block_size"] = block
    zero = [random_codes(grid, dtype, seed=2)] if has_zero else []
    codes = random_codes(shape, dtype)
    steps = scales(*grid, size=0.1 / float(abs(codes.astype(np.float32)).max()))
    return m.DequantizeLinear(codes, steps, *zero, **attributes)


def _qdq(dtype, *form):
    return lambda m, x, *shape: m.MatMul(x, dequantised(m, shape, dtype, *form))


def _bf16(m, x, depth, columns):
    weights = normal(depth, columns, scale=0.05).astype(ml_dtypes.bfloat16)
    return m.MatMul(x, m.Cast(weights, to=TensorProto.FLOAT))


# Each is called with a builder, its left operand, the depth and the columns.
PRODUCTS = {
    "2 bits": lambda *given: n_bits(*given, bits=2, block=64),
    "4 bits": n_bits,
    "4 bits, zero points": lambda *given: n_bits(*given, block=16, zeros="packed"),
    "4 bits, float zero points": lambda *given: n_bits(*given, block=256, zeros="float"),
    "NF4": bnb4,
    "INT4 QDQ": _qdq(ml_dtypes.int4, 0, 32),
    "INT8": _qdq(np.int8, 1),
    "UINT8 in blocks": _qdq(np.uint8, 0, 64, True),
    "FP8 E4M3": _qdq(ml_dtypes.float8_e4m3fn),
    "FP8 E5M2": _qdq(ml_dtypes.float8_e5m2, 1),
    "BF16": _bf16,
}


def product_model(write, depth, columns, rows="rows", dtype=np.float32):
    m = ModelBuilder(21)
    return built(m, write(m, m.input("x", [rows, depth], dtype), depth, columns))


def narrow_tower(width=128):
    """`x` [rows,width] through four narrow layers. The second quantises its activations."""
    m, shape = ModelBuilder(21), (width, width)
    x = m.Relu(n_bits(m, m.input("x", ["rows", width]), *shape, zeros="packed"))
    x = m.Tanh(n_bits(m, x, *shape, accuracy_level=4, name="rounds"))
    return built(m, PRODUCTS["INT8"](m, m.Tanh(bnb4(m, x, *shape, name="nf4")), *shape))


def assert_near(actual, expected, tolerance=1e-5):
    """Element by element, relative to the largest."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    limit = tolerance * float(abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit)
