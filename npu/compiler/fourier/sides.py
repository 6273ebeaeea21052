"""Two-sided and one-sided transforms (fft, rfft and irfft), with the input cropped or padded.

Tensors are (..., points, parts), and their lengths may be symbolic.
"""

from collections.abc import Callable

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

Transform = Callable[[Node], Node]
Side = Callable[[Builder, Node, Dim, Transform], Node]


def whole(b: Builder, x: Node, length: Dim, transform: Transform) -> Node:
    """The two-sided transform of `x`, cropped or zero-padded to this length."""
    axis = x.rank - 2
    if x.shape[axis] == length:
        return transform(x)
    kept = dims.minimum(x.shape[axis], length)
    zeros = b.broadcast(b.constant(0, x.dtype), (*x.shape[:axis], length - kept, x.shape[-1]))
    padded = b.concat([b.slice(x, axis, 0, kept), zeros], axis)
    return transform(b.reshape(padded, (*x.shape[:axis], length, x.shape[-1])))


def to_one_side(b: Builder, x: Node, length: Dim, transform: Transform) -> Node:
    """rfft: the non-negative frequencies of a real signal."""
    return b.slice(whole(b, x, length, transform), x.rank - 2, 0, length // 2 + 1)


def from_one_side(b: Builder, x: Node, length: Dim, transform: Transform) -> Node:
    """irfft: the real signal that has these non-negative frequencies.

    A frequency and its conjugate add up to twice the real part of either. The DC and Nyquist bins
    have no conjugate, and their imaginary parts are ignored.
    """
    axis, paired = x.rank - 2, (length - 1) // 2
    x = whole(b, x, length // 2 + 1, lambda resized: resized)
    real = b.constant([True, False][: 1 if x.shape[-1] == 1 else 2], DType.BOOL)
    first, last = (
        b.apply("select", real, b.slice(x, axis, start, size), 0)
        for start, size in ((0, 1), (1 + paired, length // 2 - paired))
    )
    weighted = b.concat([first, b.mul(b.slice(x, axis, 1, paired), 2), last], axis)
    return b.slice(whole(b, weighted, length, transform), x.rank - 1, 0, 1)
