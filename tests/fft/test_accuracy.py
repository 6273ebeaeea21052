"""Against numpy.fft in double precision. `pytest tests/fft/test_accuracy.py -m '' -s` shows all."""

import numpy as np
import pytest

import npu

pytestmark = pytest.mark.slow

MOST_ERROR = {"fp32": 2e-6, "fp16": 3e-3}
AMPLITUDES = (1e-3, 1, 1e3)
LENGTHS = (*range(1, 129), 1000, 4096, 10_007, 65_536, 1 << 20)


def lengths(quick):
    """All of them, of which the others are marked `large`."""
    return [n if n in quick else pytest.param(n, marks=pytest.mark.large) for n in LENGTHS]


def signals(length):
    """Noise, an impulse, a tone and a constant, at each amplitude."""
    rng, points = np.random.default_rng(length), np.arange(length)
    noise = rng.standard_normal(length) + 1j * rng.standard_normal(length)
    tone = np.exp(2j * np.pi * (points * (length // 3) % length) / length)
    kinds = [noise, points == length // 5, tone, np.ones(length)]
    return np.array([kind * amplitude for kind in kinds for amplitude in AMPLITUDES])


def worst_error(actual, expected):
    """Relative L2, of any one sequence."""
    assert actual.shape == expected.shape
    return np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def check(errors, length, precision):
    print(precision, length, *(f"{name}={error:.2e}" for name, error in errors.items()))
    assert all(error <= MOST_ERROR[precision] for error in errors.values()), errors


@pytest.mark.parametrize("precision", MOST_ERROR)
@pytest.mark.parametrize("length", lengths(quick=LENGTHS[:-1]))
def test_complex_signals_and_their_round_trips(length, precision):
    x = signals(length)
    y = npu.fft.fft(x, precision=precision)
    assert y.dtype == np.complex64
    errors = {
        "fft": worst_error(y, np.fft.fft(x)),
        "trip": worst_error(npu.fft.ifft(y, precision=precision), x),
    }
    check(errors, length, precision)


@pytest.mark.parametrize("precision", MOST_ERROR)
@pytest.mark.parametrize("length", lengths(quick=(1, 2, 3, 4, 45, 64, 67, 1000)))
def test_real_signals_and_their_round_trips(length, precision):
    x = signals(length).real
    y = npu.fft.rfft(x, precision=precision)
    back = npu.fft.irfft(y, length, precision=precision)
    assert back.dtype == np.float32
    check({"rfft": worst_error(y, np.fft.rfft(x)), "trip": worst_error(back, x)}, length, precision)


@pytest.mark.parametrize("precision", MOST_ERROR)
def test_a_million_points_of_noise(precision):
    x = np.random.default_rng(0).standard_normal(2 << 20).view(complex)
    error = worst_error(npu.fft.fft(x, precision=precision), np.fft.fft(x))
    check({"fft": error}, len(x), precision)


@pytest.mark.parametrize("length", [60, 67, 2048])
def test_fp16_scales_each_sequence_by_its_own_range(length):
    x = signals(length)[1] * np.array([[1e-25], [1e-8], [1], [1e6], [1e25]])
    check({"fft": worst_error(npu.fft.fft(x, precision="fp16"), np.fft.fft(x))}, length, "fp16")


@pytest.mark.parametrize("precision", MOST_ERROR)
@pytest.mark.parametrize("length", [60, 67, 2048])
def test_a_sequence_that_is_not_finite_spoils_only_itself(length, precision):
    x = signals(length)[:5]
    x[1, 3], x[2, 3], x[3] = np.nan, np.inf, 0
    y = npu.fft.fft(x, precision=precision)
    assert not np.isfinite(y[1:3]).any()
    assert not y[3].any()
    check({"fft": worst_error(y[::4], np.fft.fft(x[::4]))}, length, precision)


@pytest.mark.parametrize(
    ("batch", "length"), [(1, 1023), (33, 1025), (3, 61 * 61), (67, 96), (257, 7), (2, 2 * 1031)]
)
def test_batches_and_lengths_that_do_not_fill_panels(batch, length):
    x = np.random.default_rng(0).standard_normal((batch, 2 * length)).view(complex)
    check({"ifft": worst_error(npu.fft.ifft(x), np.fft.ifft(x))}, length, "fp32")
