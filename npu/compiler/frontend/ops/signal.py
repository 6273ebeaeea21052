"""Signal processing: Fourier transforms and the mel filter bank."""

from functools import partial

from npu.compiler.fourier import sides
from npu.compiler.frontend.common.indices import checked_indices, counting, rows_at
from npu.compiler.frontend.context import Context, normal_axis, operator
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Fourier, Iota, Window, require
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

_AXIS_IS_INPUT_FROM = 20
_MEL_CORNER_HZ = 700


@operator("DFT")
def dft(b: Context, x: Node, length: Node | None = None, axis: Node | None = None) -> Node:
    inverse, one_sided = bool(b.attribute("inverse", 0)), b.attribute("onesided", 0)

    def along(number: int) -> Node:
        number = normal_axis(number, x.rank)
        require(number < x.rank - 1, "the last axis holds a number's parts, so it cannot be `axis`")
        size = 2 * (x.shape[number] - 1) if inverse and one_sided else x.shape[number]
        size = size if length is None else _positive(b, length, "dft_length")
        y = _transformed(b, b.move_axis(x, number, -2), size, inverse, one_sided)
        return b.move_axis(y, x.rank - 2, number)

    if axis is None:
        return along(b.attribute("axis", 1) if b.opset < _AXIS_IS_INPUT_FROM else -2)
    if axis.data is not None:
        return along(b.integers(axis, "the axis")[0])
    # A dynamic axis selects a branch, with a transform along each possible axis.
    chosen = checked_indices(b, b.reshape(axis, ()), x.rank)
    chosen = checked_indices(b, chosen, x.rank - 1)

    def from_axis(number: int) -> Node:
        if number >= x.rank - 2:
            return along(number)
        arms = (lambda: [along(number)], lambda: [from_axis(number + 1)])
        return b.branch(b.apply("eq", chosen, number), *arms)[0]

    return from_axis(0)


@operator("STFT")
def stft(
    b: Context, x: Node, step: Node, window: Node | None = None, length: Node | None = None
) -> Node:
    if x.rank == 2:  # As torch exports a real signal, and ONNX Runtime takes it.
        x = b.reshape(x, (*x.shape, 1))
    require(x.rank == 3, "the signal must be [batch, samples, 1 or 2], not {}", x.type)
    size = window.shape[0] if window is not None and window.rank else x.shape[1]
    size = size if length is None else _positive(b, length, "frame_length")
    frames = _frames(b, x, size, _positive(b, step, "frame_step"))
    if window is not None:
        fits = window.rank == 1 and not dims.differ(window.shape[0], size)
        require(fits, "the window must be [{}], as long as a frame, not {}", size, window.type)
        frames = b.mul(frames, b.reshape(window, (size, 1)))
    return _transformed(b, frames, size, False, b.attribute("onesided", 1))


def _frames(b: Context, x: Node, size: Dim, step: Dim) -> Node:
    """(batch, frames, size, parts): a view if the size and step are known, and else a gather."""
    if isinstance(size, int) and isinstance(step, int):
        return b.emit(Window((size,), (step,), (1,)), x)
    count = (x.shape[1] - size) // step + 1
    starts = b.mul(b.reshape(b.emit(Iota(count)), (count, 1)), b.sizes(step))
    indices = b.add(starts, b.emit(Iota(size)))
    return b.move_axis(rows_at(b, b.move_axis(x, 1, 0), indices, from_end=False), 2, 0)


def _positive(b: Context, x: Node, role: str) -> Dim:
    (value,) = b.lengths(b.reshape(x, (1,)), role)
    require(not isinstance(value, int) or value > 0, "{} must be positive, not {}", role, value)
    return value


def _transformed(b: Context, x: Node, length: Dim, inverse: bool, one_sided: bool) -> Node:
    is_float = x.dtype is DType.FP32
    require(is_float, "the card transforms FP16 and FP32, not {}: cast it", x.dtype.name)
    side = sides.whole
    if one_sided and inverse:
        side = sides.from_one_side
    elif one_sided:
        is_real = not dims.differ(x.shape[-1], 1)
        require(is_real, "onesided needs a real signal, with a last axis of 1, not {}", x.type)
        side = sides.to_one_side
    return side(b, x, length, partial(b.emit, Fourier(inverse)))


@operator("MelWeightMatrix")
def mel_weights(b: Context, bands: Node, length: Node, rate: Node, low: Node, high: Node) -> Node:
    (count,), (points,) = b.lengths(bands, "num_mel_bins"), b.lengths(length, "dft_length")
    rate, low, high, spread, parts = (
        b.cast(b.reshape(each, ()), DType.FP64)
        for each in (rate, low, high, b.sizes(points + 1), b.sizes(count + 2))
    )
    # Even steps in mels are even steps in this logarithm.
    low, high = (b.apply("log1p", b.div(each, _MEL_CORNER_HZ)) for each in (low, high))
    pitches = b.add(b.mul(counting(b, count + 2, DType.FP64), b.div(b.sub(high, low), parts)), low)
    hertz = b.mul(b.apply("expm1", pitches), _MEL_CORNER_HZ)
    edges = b.apply("floor", b.div(b.mul(hertz, spread), rate))
    left, centre, right = (b.slice(edges, 0, start, count) for start in range(3))
    bins = counting(b, points // 2 + 1, DType.FP64, 1)
    foot = b.apply("select", b.apply("lt", bins, centre), left, right)
    slope = b.apply("max", b.div(b.sub(bins, foot), b.sub(centre, foot)), 0)
    slope = b.apply("select", b.apply("eq", centre, foot), 0, slope)
    weights = b.apply("select", b.apply("eq", bins, centre), 1, slope)
    return b.convert(weights, element_type(b.attribute("output_datatype", 1)))
