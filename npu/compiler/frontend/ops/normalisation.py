"""Normalisations. Each is reductions and arithmetic over the same rows, which fuse."""

from collections.abc import Sequence

from npu.compiler.frontend.common.algebra import norm
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Window
from npu.isa import dims
from npu.isa.dtypes import DType


def _moments(b: Builder, x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, Node, Node]:
    """The mean, `x` less the mean, and the standard deviation."""
    mean = b.mean(x, axes)
    centred = b.sub(x, mean)
    return mean, centred, b.apply("sqrt", b.add(b.mean(b.mul(centred, centred), axes), epsilon))


def _per_channel(b: Context, values: Node, x: Node) -> Node:
    return b.reshape(b.cast(values, x.dtype), (*values.shape, *(1,) * (x.rank - 1 - values.rank)))


def layer_normalised(
    b: Builder, x: Node, scale: Node, bias: Node | None, axes: Sequence[int], epsilon: float
) -> tuple[Node, ...]:
    """The result, the mean and the inverse of the standard deviation."""
    mean, centred, deviation = _moments(b, x, axes, epsilon)
    y = b.mul(b.div(centred, deviation), scale)
    statistics = (b.cast(each, DType.FP32) for each in (mean, b.div(1, deviation)))
    return (b.add(y, bias) if bias else y, *statistics)


def rms_normalised(
    b: Builder, x: Node, scale: Node, axes: Sequence[int], epsilon: float
) -> tuple[Node, Node]:
    """The result, and the inverse of the root mean square."""
    root = b.apply("sqrt", b.add(b.mean(b.mul(x, x), axes), epsilon))
    return b.mul(b.cast(b.div(x, root), scale.dtype), scale), b.cast(b.div(1, root), DType.FP32)


@operator("LayerNormalization")
def layer_norm(b: Context, x: Node, scale: Node, bias: Node | None = None) -> tuple[Node, ...]:
    b.ignore("stash_type")
    axes = range(b.axis(-1, x.rank), x.rank)
    return layer_normalised(b, x, scale, bias, axes, b.attribute("epsilon", 1e-5))


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(b: Context, x: Node, scale: Node) -> tuple[Node, Node]:
    b.ignore("stash_type")
    axes = range(b.axis(-1, x.rank), x.rank)
    return rms_normalised(b, x, scale, axes, b.attribute("epsilon", 1e-5))


@operator("InstanceNormalization")
def instance_norm(b: Context, x: Node, scale: Node, bias: Node) -> Node:
    _, centred, deviation = _moments(b, x, range(2, x.rank), b.attribute("epsilon", 1e-5))
    y = b.mul(b.div(centred, deviation), _per_channel(b, scale, x))
    return b.add(y, _per_channel(b, bias, x))


@operator("GroupNormalization")
def group_norm(b: Context, x: Node, scale: Node, bias: Node) -> Node:
    b.ignore("stash_type")
    groups = b.required("num_groups")
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, dims.product(x.shape[2:])))
    _, centred, deviation = _moments(b, grouped, (2, 3), b.attribute("epsilon", 1e-5))
    # Before opset 21, a whole group has one scale and one bias.
    scale, bias = (b.reshape(p, (groups, p.shape[0] // groups, 1)) for p in (scale, bias))
    return b.reshape(b.add(b.mul(b.div(centred, deviation), scale), bias), x.shape)


@operator("MeanVarianceNormalization")
def mean_variance_norm(b: Context, x: Node) -> Node:
    axes = b.axes(None, x.rank)
    _, centred, deviation = _moments(b, x, (0, 2, 3) if axes is None else axes or range(x.rank), 0)
    return b.div(centred, b.add(deviation, b.attribute("epsilon", 1e-9)))


@operator("BatchNormalization")
def batch_norm(b: Context, x: Node, *parameters: Node) -> Node:
    b.ignore("momentum", "spatial")  # The statistics' own shape tells which they are.
    if b.attribute("training_mode", 0):
        raise ValueError("training mode is not supported")
    scale, bias, mean, variance = (_per_channel(b, each, x) for each in parameters)
    factor = b.div(scale, b.apply("sqrt", b.add(variance, b.attribute("epsilon", 1e-5))))
    return b.add(b.mul(x, factor), b.sub(bias, b.mul(mean, factor)))


@operator("LpNormalization")
def lp_norm(b: Context, x: Node) -> Node:
    length = norm(b, x, [b.axis(-1, x.rank)], b.attribute("p", 2))
    return b.apply("select", b.apply("eq", length, 0), 0, b.div(x, length))


@operator("LRN")
def local_response_norm(b: Context, x: Node) -> Node:
    size, last = b.required("size"), b.move_axis(x, 1, -1)
    wide = b.pad_axis(last, x.rank - 1, (size - 1) // 2, size // 2, b.constant(0, x.dtype))
    rows = b.reshape(wide, (dims.product(wide.shape[:-1]), wide.shape[-1], 1))
    near = b.emit(Window((size,), (1,), (1,)), rows)
    energy = b.reshape(b.reduce("add", b.mul(near, near), [2]), last.shape)
    base = b.add(b.mul(energy, b.attribute("alpha", 1e-4) / size), b.attribute("bias", 1.0))
    return b.move_axis(b.div(last, b.apply("pow", base, b.attribute("beta", 0.75))), -1, 1)
