"""Resize and Upsample, one axis at a time.

Coordinates are FP32 and computed in ONNX Runtime's order, since their rounding decides which
element is the nearest.
"""

from dataclasses import dataclass

from npu.compiler.frontend.common.dynamic_axes import checked, count_of
from npu.compiler.frontend.common.indices import counting, rows_at
from npu.compiler.frontend.common.interpolation import (
    Taps,
    as_float,
    clamped,
    summed,
    taps_around,
    zero_outside,
)
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Concat
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_MAPPINGS = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# With a scale of few binary digits, FP32 multiplies any real length exactly, so a formula will do.
_MAX_EXACT_NUMERATOR = 256


@dataclass(frozen=True)
class _Method:
    mode: str
    mapping: str = "asymmetric"
    rounding: str = "outwards"  # Before opset 11: down when enlarging, and up when shrinking.
    cubic: float | None = None
    antialias: bool = False
    excludes_outside: bool = False
    outside: float = 0


@dataclass(frozen=True)
class _Axis:
    length: Dim
    size: Dim
    scale: Node
    factor: int | None  # The scale, if it is known to be a whole number.


@operator("Resize", "Upsample")
def resize(b: Context, x: Node, *operands: Node | None) -> Node:
    region = sizes = None
    if b.op_type == "Upsample" or b.opset < 11:
        scales = operands[0] if operands else b.constant(b.required("scales"), DType.FP32)
        method = _Method(b.choice("mode", "nearest", "linear", "bilinear"))
    else:
        given = (None if each is None or 0 in each.shape else each for each in operands)
        region, scales, sizes = (*given, None, None, None)[:3]
        method = _method(b)
    axes = b.axes(None, x.rank) or range(x.rank)
    target = scales or sizes
    if target is None or (scales and sizes) or count_of(target, "scales") != len(axes):
        raise ValueError(f"it needs either scales or sizes, one for each of {len(axes)} axes")
    lengths = [x.shape[axis] for axis in axes]
    policy = b.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales:
        resized_axes = [_scaled(b, *each) for each in zip(lengths, _items(b, scales), strict=True)]
    else:
        resized_axes = _sized(b, lengths, b.lengths(target, "the sizes"), policy)
    crops: list[tuple[Node, Node] | None] = [None] * len(axes)
    if method.mapping == "tf_crop_and_resize":
        if region is None:
            raise ValueError("tf_crop_and_resize needs a roi")
        bounds = _items(b, b.cast(region, DType.FP32))
        crops = list(zip(bounds[: len(axes)], bounds[len(axes) :], strict=True))

    # With the channels last, as convolutions leave them, a gather moves long runs of memory.
    order = [0, *range(2, x.rank), 1] if x.rank > 2 else list(range(x.rank))
    y = b.transpose(x, order)
    if method.mode != "nearest" and x.dtype.kind != "f":
        y = b.cast(y, DType.FP64)
    for axis, resized, crop in reversed(list(zip(axes, resized_axes, crops, strict=True))):
        y = _resize_axis(b, y, order.index(axis), resized, crop, method)
    if y.dtype is not x.dtype:
        y = b.cast(b.apply("round", y), x.dtype)
    return b.transpose(y, [order.index(axis) for axis in range(x.rank)])


def _method(b: Context) -> _Method:
    mode = b.choice("mode", "nearest", "linear", "cubic")
    cubic = b.attribute("cubic_coeff_a", -0.75)
    return _Method(
        mode,
        b.choice("coordinate_transformation_mode", *_MAPPINGS),
        b.choice("nearest_mode", *_ROUNDINGS),
        cubic if mode == "cubic" else None,
        bool(b.attribute("antialias", 0)),
        bool(b.attribute("exclude_outside", 0)),
        b.attribute("extrapolation_value", 0.0),
    )


def _items(b: Context, x: Node) -> list[Node]:
    """A list's elements. Exporters join constant ones to computed ones, and those stay constant."""
    if isinstance(x.op, Concat):
        return [item for part in x.inputs for item in _items(b, part)]
    return [b.reshape(b.slice(x, 0, at, 1), ()) for at in range(count_of(x, "values"))]


def _scaled(b: Context, length: Dim, scale: Node) -> _Axis:
    is_usable = b.apply("and", b.apply("lt", 0, scale), b.apply("lt", scale, float("inf")))
    scale = checked(b, scale, is_usable, "its scales must be positive and finite")
    if scale.data is not None:
        numerator, denominator = float(scale.data).as_integer_ratio()
        if numerator <= _MAX_EXACT_NUMERATOR:
            factor = numerator if denominator == 1 else None
            return _Axis(length, length * numerator // denominator, scale, factor)
    (size,) = b.lengths(b.cast(b.mul(scale, as_float(b, length)), DType.INT64), "the size")
    return _Axis(length, size, scale, None)


def _sized(b: Context, lengths: list[Dim], sizes: list[Dim], policy: str) -> list[_Axis]:
    pairs = list(zip(lengths, sizes, strict=True))
    scales = [b.div(as_float(b, size), as_float(b, length)) for length, size in pairs]
    if policy == "stretch":
        factors = [_whole_ratio(size, length) for length, size in pairs]
        return list(map(_Axis, lengths, sizes, scales, factors))
    listed = b.concat([b.reshape(each, (1,)) for each in scales], 0)
    scale = b.reshape(b.reduce("min" if policy == "not_larger" else "max", listed, [0]), ())
    rounded = b.add(b.mul(b.cast(b.sizes(lengths), DType.FP32), scale), 0.5)
    sizes = b.lengths(b.cast(rounded, DType.INT64), "the sizes")
    return [_Axis(*pair, scale, None) for pair in zip(lengths, sizes, strict=True)]


def _whole_ratio(size: Dim, length: Dim) -> int | None:
    ratio = size // length if length != 0 else None
    return ratio if isinstance(ratio, int) and ratio * length == size else None


def _only_repeats(factor: int | None, method: _Method) -> bool:
    """Whether element i of the result is element i // factor."""
    if factor is None or method.mapping == "tf_crop_and_resize":
        return False
    if factor == 1 or method.mode != "nearest":
        return factor == 1
    if method.mapping in _CENTRED:
        return method.rounding.startswith("round")
    if method.mapping == "asymmetric" and method.rounding == "round_prefer_floor":
        return factor == 2
    return method.mapping != "align_corners" and method.rounding in ("floor", "outwards")


def _resize_axis(
    b: Context, x: Node, axis: int, resized: _Axis, crop: tuple[Node, Node] | None, method: _Method
) -> Node:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if resized.factor is not None and _only_repeats(resized.factor, method):
        spread = b.reshape(x, (*before, resized.length, 1, *after))
        repeated = b.broadcast(spread, (*before, resized.length, resized.factor, *after))
        return b.reshape(repeated, (*before, resized.size, *after))
    if crop and resized.factor == 1 and [each.data for each in crop] == [0, 1]:
        return x
    coordinates = _coordinates(b, resized, crop, method.mapping)
    rows, others = b.move_axis(x, axis, 0), (1,) * (x.rank - 1)
    if method.mode == "nearest":
        nearest = b.cast(_rounded(b, coordinates, resized.scale, method.rounding), DType.INT64)
        y = rows_at(b, rows, clamped(b, nearest, resized.length))
    else:
        positions, weights = _filter_taps(b, coordinates, resized, method)
        shares = b.reshape(b.cast(weights, x.dtype), weights.shape + others)
        y = summed(b, b.mul(rows_at(b, rows, positions), shares))
    if crop:
        is_inside = b.apply("eq", coordinates, clamped(b, coordinates, resized.length))
        y = b.apply("select", b.reshape(is_inside, (resized.size, *others)), y, method.outside)
    return b.move_axis(y, 0, axis)


def _coordinates(b: Context, resized: _Axis, crop: tuple[Node, Node] | None, mapping: str) -> Node:
    """Where each element of the result lies in the operand."""
    places = counting(b, resized.size, DType.FP32)
    last, gaps = as_float(b, resized.length - 1), as_float(b, dims.maximum(resized.size - 1, 1))
    is_several = b.apply("lt", 1, b.sizes(resized.size))
    if crop:
        start, end = crop
        first = b.mul(start, last)
        spread = b.add(first, b.div(b.mul(b.mul(places, b.sub(end, start)), last), gaps))
        return b.apply("select", is_several, spread, b.mul(b.mul(b.add(start, end), 0.5), last))
    if mapping == "align_corners":
        return b.div(b.mul(places, last), gaps)
    if mapping == "asymmetric":
        return b.div(places, resized.scale)
    centres = b.div(b.add(places, 0.5), resized.scale)
    if mapping == "tf_half_pixel_for_nn":
        # An axis that keeps its scale is left alone, even if that is known only at run time.
        return b.apply("select", b.apply("eq", resized.scale, 1), places, centres)
    if mapping == "half_pixel_symmetric":
        length = as_float(b, resized.length)
        covered = b.div(as_float(b, resized.size), b.mul(resized.scale, length))
        centres = b.add(b.mul(b.mul(length, 0.5), b.sub(1, covered)), centres)
    centres = b.sub(centres, 0.5)
    return b.apply("select", is_several, centres, 0) if mapping == "pytorch_half_pixel" else centres


def _rounded(b: Context, x: Node, scale: Node, rounding: str) -> Node:
    down, up = b.apply("floor", x), b.apply("ceil", x)
    if rounding in ("floor", "ceil"):
        return down if rounding == "floor" else up
    if rounding == "outwards":
        return b.apply("select", b.apply("lt", scale, 1), up, down)
    compare = "le" if rounding == "round_prefer_floor" else "lt"
    return b.apply("select", b.apply(compare, b.sub(x, down), 0.5), down, up)


def _filter_taps(b: Context, coordinates: Node, resized: _Axis, method: _Method) -> Taps:
    radius: Dim = 1 if method.cubic is None else 2
    distance_scale = None
    if method.antialias:
        distance_scale = b.apply("min", resized.scale, 1)
        widened = b.apply("ceil", b.div(as_float(b, radius), distance_scale))
        is_empty = b.apply("eq", b.sizes(resized.size), 0)
        (radius,) = b.lengths(b.cast(b.apply("select", is_empty, 1, widened), DType.INT64), "taps")
    taps = taps_around(b, coordinates, radius, method.cubic, distance_scale)
    positions, weights = zero_outside(b, taps, resized.length)
    weights = weights if method.excludes_outside else taps.weights
    if method.antialias or method.excludes_outside:
        total = b.reduce("add", weights, [0])
        weights = b.div(weights, b.apply("select", b.apply("eq", total, 0), 1, total))
    return Taps(positions, weights)
