"""Reductions, and the normalisations that are made of them."""

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.graph import Node
from npu.compiler.primitives import Iota
from npu.isa.dtypes import DType

_PLAIN = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}


@operator(*_PLAIN, "ReduceMean", "ReduceL2")
def reduction(b: Context, x: Node, given_axes: Node | None = None) -> Node:
    none_means_none = b.attribute("noop_with_empty_axes", 0)
    axes = b.axes(given_axes, x.rank) or ([] if none_means_none else list(range(x.rank)))
    if b.op_type == "ReduceMean":
        result = b.mean(x, axes)
    elif b.op_type == "ReduceL2":
        result = b.apply("sqrt", b.reduce("add", b.mul(x, x), axes))
    else:
        result = b.reduce(_PLAIN[b.op_type], x, axes)
    return result if b.attribute("keepdims", 1) else b.squeeze(result, axes)


@operator("ArgMax", "ArgMin")
def arg_extreme(b: Context, x: Node) -> Node:
    axis = b.axis(0, x.rank)
    size = x.shape[axis]
    best = b.reduce("max" if b.op_type == "ArgMax" else "min", x, [axis])
    # A NaN makes `best` NaN, which equals nothing. As in NumPy, its position is the answer.
    found = b.apply("or", b.apply("eq", x, best), b.apply("not", b.apply("eq", x, x)))
    positions = b.reshape(b.emit(Iota(size)), (size,) + (1,) * (x.rank - axis - 1))
    function, miss = ("max", 0) if b.attribute("select_last_index", 0) else ("min", size)
    result = b.reduce(function, b.apply("select", found, positions, b.sizes(miss)), [axis])
    return result if b.attribute("keepdims", 1) else b.squeeze(result, [axis])


@operator("Softmax", "LogSoftmax")
def softmax(b: Context, x: Node) -> Node:
    # Before opset 13, a row is the axis together with all that follow it.
    axes = [b.axis(-1, x.rank)] if b.opset >= 13 else list(range(b.axis(1, x.rank), x.rank))
    shifted = b.sub(x, b.reduce("max", x, axes))
    powers = b.apply("exp", shifted)
    total = b.reduce("add", powers, axes)
    if b.op_type == "LogSoftmax":
        return b.sub(shifted, b.apply("log", total))
    return b.div(powers, total)


@operator("LayerNormalization")
def layer_norm(b: Context, x: Node, scale: Node, bias: Node | None = None) -> tuple[Node, ...]:
    b.ignore("stash_type")
    axes = range(b.axis(-1, x.rank), x.rank)
    mean = b.mean(x, axes)
    centred = b.sub(x, mean)
    variance = b.mean(b.mul(centred, centred), axes)
    deviation = b.apply("sqrt", b.add(variance, b.attribute("epsilon", 1e-5)))
    y = b.mul(b.div(centred, deviation), scale)
    statistics = (b.cast(each, DType.FP32) for each in (mean, b.div(1, deviation)))
    return (b.add(y, bias) if bias else y, *statistics)


@operator("BatchNormalization")
def batch_norm(b: Context, x: Node, *parameters: Node) -> Node:
    b.ignore("momentum")
    if b.attribute("training_mode", 0) or not b.attribute("spatial", 1):
        raise ValueError("only inference with one statistic for each channel is supported")
    per_channel = (x.shape[1],) + (1,) * (x.rank - 2)
    scale, bias, mean, variance = (b.reshape(b.cast(p, x.dtype), per_channel) for p in parameters)
    factor = b.div(scale, b.apply("sqrt", b.add(variance, b.attribute("epsilon", 1e-5))))
    return b.add(b.mul(x, factor), b.sub(bias, b.mul(mean, factor)))
