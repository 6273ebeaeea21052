"""Pooling in any number of dimensions, as reductions over sliding windows."""

from collections.abc import Sequence

from npu.compiler.frontend.common.algebra import norm
from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.common.windows import window_geometry
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType
from npu.isa.functions import reduction_identity


@operator("AveragePool", "LpPool")
def pool(b: Context, x: Node) -> Node:
    geometry = window_geometry(b, x, b.required("kernel_shape"), b.attribute("ceil_mode", 0))
    windows, axes = geometry.windows(b, x, 0, 0), geometry.window_axes
    if b.op_type == "LpPool":
        y = norm(b, windows, axes, b.attribute("p", 2))
    else:
        ones = b.broadcast(b.constant(1, x.dtype), (1, 1, *x.shape[2:]))
        counts_padding = b.attribute("count_include_pad", 0)
        # ONNX's reference counts what overhangs too. Torch and ONNX Runtime do not, which settles
        # it for the windows that exporters write. Those are never dilated.
        if counts_padding and max(geometry.window.dilations) > 1 and any(geometry.overhang):
            raise ValueError(
                "runtimes disagree on the divisor of a dilated window that overhangs its padding; "
                "turn off ceil_mode or count_include_pad"
            )
        counted = geometry.windows(b, ones, counts_padding, 0)
        y = b.div(b.reduce("add", windows, axes), b.reduce("add", counted, axes))
    return b.move_axis(b.squeeze(y, axes), -1, 1)


@operator("MaxPool")
def max_pool(b: Context, x: Node) -> list[Node]:
    geometry = window_geometry(b, x, b.required("kernel_shape"), b.attribute("ceil_mode", 0))
    axes, lowest = geometry.window_axes, reduction_identity("max", x.dtype).item()
    windows = geometry.windows(b, x, lowest, lowest)
    results = [b.reduce("max", windows, axes)]
    by_columns = b.attribute("storage_order", 0)
    if b.output_count > 1:
        batch, channels, *space = x.shape
        area, nowhere = dims.product(space), reduction_identity("min", DType.INT64).item()
        numbered = b.reshape(counting(b, area, DType.INT64), (1, 1, *space))
        places = geometry.windows(b, numbered, nowhere, nowhere)
        is_nan = b.apply("not", b.apply("eq", windows, windows))
        is_peak = b.apply("or", b.apply("eq", windows, results[0]), is_nan)
        first = b.reduce("min", b.apply("select", is_peak, places, nowhere), axes)
        planes = counting(b, batch * channels, DType.INT64)
        planes = b.reshape(planes, (batch, *(1,) * (first.rank - 2), channels))
        first = _by_columns(b, first, space) if by_columns else first
        results.append(b.add(first, b.mul(planes, b.sizes(area))))
    return [b.move_axis(b.squeeze(each, axes), -1, 1) for each in results]


def _by_columns(b: Context, place: Node, space: Sequence[Dim]) -> Node:
    """From a position in row-major order to the same in column-major order."""
    result = b.constant(0, DType.INT64)
    for length in map(b.sizes, reversed(space)):
        result = b.add(b.mul(result, length), b.apply("rem", place, length))
        place = b.div(place, length)
    return result


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(b: Context, x: Node) -> Node:
    axes = range(2, x.rank)
    if b.op_type == "GlobalLpPool":
        return norm(b, x, axes, b.attribute("p", 2))
    return b.mean(x, axes) if b.op_type == "GlobalAveragePool" else b.reduce("max", x, axes)
