"""Products and convolutions that are fused with what surrounds them, and the forms of GELU."""

from collections.abc import Sequence

from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.activations import sigmoid
from npu.compiler.frontend.ops.contrib.operands import biased, contrib, number, shaped
from npu.compiler.frontend.ops.convolution import convolution
from npu.compiler.frontend.ops.linear_algebra import gemm, matmul
from npu.compiler.frontend.ops.slicing import parts_of
from npu.compiler.ir.graph import Node
from npu.errors import quoted
from npu.isa.dtypes import DType

# Each activation that may be fused, and the attributes that its parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


@contrib("Gelu", "BiasGelu")
def gelu(b: Context, x: Node, bias: Node | None) -> Node:
    return b.call("Gelu", biased(b, x, bias))


@contrib("FastGelu")
def fast_gelu(b: Context, x: Node, bias: Node | None) -> Node:
    return b.call("Gelu", biased(b, x, bias), approximate="tanh")


@contrib("QuickGelu")
def quick_gelu(b: Context, x: Node) -> Node:
    """With an alpha of 1, it is how the optimiser writes SiLU."""
    alpha = number(b, "alpha", 1.702)
    return b.mul(x, sigmoid(b, x if alpha == 1 else b.mul(x, alpha)))


@contrib("BiasSplitGelu")
def gated_gelu(b: Context, x: Node, bias: Node) -> Node:
    half = x.shape[-1] // 2
    x = shaped(b, x, "X", None, None, 2 * half)
    values, gates = parts_of(b, biased(b, x, bias), 2, [half, half])
    return b.mul(values, b.call("Gelu", gates))


@contrib("BiasAdd")
def bias_add(b: Context, x: Node, bias: Node, skip: Node) -> Node:
    return b.add(biased(b, x, bias), skip)


@contrib("GemmFastGelu")
def product_with_gelu(b: Context, x: Node, weights: Node, bias: Node | None) -> Node:
    return fast_gelu(b, matmul(b, x, weights), bias)


@contrib("FusedMatMul", "TransposeMatMul")
def fused_matmul(b: Context, left: Node, right: Node) -> Node:
    def arranged(x: Node, letter: str) -> Node:
        if number(b, f"transBatch{letter}", 0):
            if x.rank < 3:
                raise ValueError(f"transBatch{letter} needs batch axes, but is given {x.type}")
            x = b.move_axis(x, 0, -2)
        return b.move_axis(x, -1, -2) if number(b, f"trans{letter}", 0) and x.rank > 1 else x

    product = matmul(b, arranged(left, "A"), arranged(right, "B"))
    return product if (alpha := number(b, "alpha", 1.0)) == 1 else b.mul(product, alpha)


@contrib("DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Context, x: Node, weights: Node, b_scale: Node, b_zero_point: Node | None, bias: Node | None
) -> Node:
    """DynamicQuantizeLinear, and then MatMulIntegerToFloat."""
    low, high = (
        b.apply(end, b.reshape(b.reduce(end, x, range(x.rank)), ()), 0) for end in ("min", "max")
    )
    scale = b.apply("select", b.apply("eq", low, high), 1, b.div(b.sub(high, low), 255))
    zero = b.cast(b.apply("round", b.div(b.apply("neg", low), scale)), DType.UINT8)
    values = b.call("QuantizeLinear", x, scale, zero)
    operands = values, weights, scale, b_scale, zero, b_zero_point, bias
    return b.call("MatMulIntegerToFloat", *operands, domain="com.microsoft")


@contrib("FusedGemm")
def fused_gemm(b: Context, left: Node, right: Node, bias: Node | None) -> Node:
    kind = _activation(b)
    given = {name: b.attribute(f"activation_{name}") for name in _ACTIVATIONS.get(kind, ())}
    return _activated(b, gemm(b, left, right, bias), kind, list(given.values()))


@contrib("FusedConv")
def fused_convolution(
    b: Context, x: Node, weights: Node, bias: Node | None, residual: Node | None
) -> Node:
    kind, parameters = _activation(b), b.attribute("activation_params", [])
    if len(parameters) != (count := len(_ACTIVATIONS.get(kind, ()))):
        raise ValueError(f"its activation takes {count} activation_params, not {len(parameters)}")
    y = convolution(b, x, weights, bias)
    return _activated(b, b.add(y, residual) if residual else y, kind, parameters)


def _activation(b: Context) -> str:
    if (kind := str(b.attribute("activation", ""))) not in ("", *_ACTIVATIONS):
        raise ValueError(f"the activation {quoted(kind)} is not supported")
    return kind


def _activated(b: Context, x: Node, kind: str, parameters: Sequence[float | None]) -> Node:
    if kind == "Clip":
        return b.call(kind, x, *(None if n is None else b.constant(n, x.dtype) for n in parameters))
    return b.call(kind, x, **dict(zip(_ACTIVATIONS[kind], parameters, strict=True))) if kind else x


@contrib("NhwcConv")
def channels_last_convolution(b: Context, x: Node, weights: Node, bias: Node | None) -> Node:
    x, weights = (b.move_axis(each, -1, 1) for each in (x, weights))
    return b.move_axis(convolution(b, x, weights, bias), 1, -1)
