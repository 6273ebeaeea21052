"""The arguments of npu.fft mean what scipy's do."""

import inspect

import numpy as np
import pytest
import scipy.fft

import npu
from tests.support.onnx_models import normal
from tests.support.operator_checks import Choices


def assert_as_scipy(name, x, *arguments, **keywords):
    before = np.array(x)
    actual = getattr(npu.fft, name)(x, *arguments, **keywords)
    np.testing.assert_array_equal(x, before)
    expected = getattr(scipy.fft, name)(before, *arguments, **keywords)
    assert actual.shape == expected.shape
    assert actual.dtype == (np.complex64 if np.iscomplexobj(expected) else np.float32)
    assert np.linalg.norm(actual - expected) <= 2e-6 * np.linalg.norm(expected)


def operand(name, *shape):
    return normal(*shape) if name[0] == "r" else normal(*shape) + 1j * normal(*shape, seed=1)


@pytest.mark.parametrize("name", npu.fft.__all__)
def test_a_function_has_scipys_parameters_and_defaults(name):
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (getattr(npu.fft, name), getattr(scipy.fft, name))
    )
    assert ours[:-1] == theirs
    assert_as_scipy(name, operand(name, 3, 4, 5))


@pytest.mark.parametrize("name", npu.fft.__all__)
def test_random_lengths_axes_and_norms(name):
    choose = Choices(npu.fft.__all__.index(name))
    for _ in range(5):
        shape = choose.integers(2, 9, choose.integers(2, 4))
        count = {"t": 1, "2": 2}.get(name[-1]) or choose.integers(1, len(shape))
        lengths, axes = choose.integers(1, 12, count), choose.axes(len(shape), count)
        if name[-1] == "t":
            (lengths,), (axes,) = lengths, axes
        norm = choose.one_of(None, "backward", "ortho", "forward")
        x = operand(name, *shape)
        assert_as_scipy(name, x, choose.one_of(None, lengths, lengths), axes, norm)


@pytest.mark.parametrize(
    ("name", "shape", "keywords"),
    [
        ("fftn", (3, 4, 5), {"s": (6, 2)}),
        ("fftn", (3, 4), {"s": (-1, 6), "axes": (0, 1)}),
        ("irfftn", (3, 4), {"s": (2, -1), "axes": (0, 1)}),
        ("fftn", (3, 4), {"s": 5, "axes": 0}),
        ("fftn", (3, 4), {"axes": ()}),
        ("fft2", (2, 3, 4), {"axes": (0, 1, 2)}),
        ("fft", (0, 4), {}),
        ("rfft", (0, 4), {}),
        ("fft", (2, 0), {"n": 3}),
        ("irfft", (2, 1), {"n": 1}),
        ("fft", (1, 2) * 6, {"axis": 3}),
        ("fft", (6,), {"n": np.int64(4), "overwrite_x": True, "workers": -1, "plan": None}),
    ],
)
def test_unusual_arguments(name, shape, keywords):
    assert_as_scipy(name, operand(name, *shape), **keywords)


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("name", ["fft", "irfft"])
@pytest.mark.parametrize(
    "x",
    [
        [[1, 2, 3, 4], [5, 6, 7, 9]],
        np.eye(2, 4, dtype=bool),
        normal(2, 4).astype(np.float16),
        normal(2, 4).astype(">f4"),
        normal(2, 8).astype(float).view(complex),
        normal(4, 2).T,
        normal(2, 8)[::-1, ::2],
        np.broadcast_to(np.complex64(1j + 2), (2, 4)),
        read_only(normal(2, 4)),
        np.frombuffer(b"?" + normal(8).tobytes(), np.float32, offset=1).reshape(2, 4),
    ],
)
def test_any_array_of_numbers_will_do(name, x):
    assert_as_scipy(name, x)


@pytest.mark.parametrize(
    ("name", "x", "keywords", "message"),
    [
        ("fft", [1, 2], {"n": 0}, "1 point or more"),
        ("fft", [1, 2], {"n": -1}, "1 point or more"),
        ("fft", [], {}, "1 point or more"),
        ("irfft", [1], {}, "1 point or more"),
        ("fft", [1, 2], {"n": 2.5}, "must be an integer"),
        ("fft", [1, 2], {"axis": 1}, "axis 1 is out of range"),
        ("fft", 3, {}, "out of range"),
        ("fft", [1, 2], {"norm": "both"}, "norm must be"),
        ("fft", [1, 2], {"workers": 0}, "workers must be"),
        ("fft", [1, 2], {"plan": object()}, "plan must be None"),
        ("fft", ["a", "b"], {}, "must hold numbers"),
        ("fft", [[1, 2], [3]], {}, "not an array"),
        ("rfft", [1j, 2], {}, "must be real"),
        ("fft2", [1, 2], {}, "out of range"),
        ("fftn", [[1, 2]], {"axes": (1, -1)}, "must all differ"),
        ("fftn", [[1, 2]], {"s": (2,), "axes": (0, 1)}, "a length for each"),
        ("rfftn", [[1, 2]], {"axes": ()}, "needs an axis"),
    ],
)
def test_what_scipy_refuses_is_refused_with_a_reason(name, x, keywords, message):
    with pytest.raises((ValueError, TypeError, IndexError, NotImplementedError)):
        getattr(scipy.fft, name)(x, **keywords)
    with pytest.raises(npu.NpuError, match=message):
        getattr(npu.fft, name)(x, **keywords)


def test_an_unknown_precision_is_refused():
    with pytest.raises(npu.NpuError, match='fp16 or fp32, not "int8"'):
        npu.fft.fft([1, 2], precision="int8")


@pytest.mark.parametrize(
    ("lengths", "message"),
    [((2**23 + 1, 1), "at most 8,388,608 points"), ((1, 2**61 - 1), "DDR"), ((2**23,) * 2, "DDR")],
)
def test_a_transform_that_is_too_large_is_refused_at_once(lengths, message):
    with pytest.raises(npu.NpuError, match=message):
        npu.fft.fft2([[1, 2]], lengths)
