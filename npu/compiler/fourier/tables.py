"""The constants of a transform, in double precision. `sign` is that of the exponent."""

from functools import reduce

import numpy as np

from npu.isa.dtypes import Array
from npu.isa.tile import Shape


def roots(powers: Array, order: int, sign: int) -> Array:
    """Powers of a root of unity. They are reduced as integers, and exact on the axes."""
    powers = powers % order
    found = np.exp(sign * 2j * np.pi / order * powers)
    return np.where(4 * powers % order == 0, found.round(), found)


def stage_matrices(frequencies: Array, radix: int, sign: int) -> Array:
    """For each frequency so far, the small DFT with its twiddles multiplied in, as real numbers.

    The axes are those of `frequencies`, the new digit, the result's part, the operand's part, and
    the digit that is summed over.
    """
    done, digits = frequencies.size, np.arange(radix)
    found = roots(next_frequencies(frequencies, radix)[..., None] * digits, done * radix, sign)
    rows = np.stack([found.real, -found.imag], -2), np.stack([found.imag, found.real], -2)
    return np.stack(rows, -3)


def next_frequencies(frequencies: Array, radix: int) -> Array:
    """A stage adds the most significant digit, as a last axis."""
    return np.asarray(frequencies[..., None] + frequencies.size * np.arange(radix))


def twiddles(radices: Shape, columns: int, sign: int) -> Array:
    """The four-step algorithm's twiddle factors: (the digits of a frequency..., columns)."""
    frequencies = reduce(next_frequencies, radices, np.zeros((), np.int64))
    return roots(frequencies[..., None] * np.arange(columns), frequencies.size * columns, sign)


def chirp(length: int, sign: int) -> Array:
    return roots(np.arange(length) ** 2, 2 * length, sign)


def chirp_filter(length: int, padded: int, sign: int) -> Array:
    """The spectrum of Bluestein's convolution filter, divided by `padded` for the inverse FFT."""
    taps = np.zeros(padded, complex)
    taps[:length] = chirp(length, -sign)
    taps[padded - length + 1 :] = taps[length - 1 : 0 : -1]
    return np.fft.fft(taps) / padded
