"""The GEMM's slices of depth, and its indirect rows, at run-time lengths and on every CPU."""

import numpy as np
import pytest

import npu
from npu.emulator.jit.kernels.blocking import SLICE_WORDS
from npu.hardware.spec import STCP920
from tests.emulator.conftest import TARGETS
from tests.support.guarded_launches import GuardedProgram
from tests.support.onnx_models import ModelBuilder, normal, oracle


def guarded(model, cpu, precision=None):
    compiled = npu.compile(model, precision)
    return GuardedProgram(compiled.lower_looped(None, STCP920), compiled.weights, TARGETS[cpu])


def small_integers(rng, shape, dtype):
    """Their sums are exact in any order, and in FP16."""
    return rng.integers(-1 if np.dtype(dtype).kind == "f" else 0, 2, shape).astype(dtype)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("cpu", TARGETS)
def test_a_depth_of_several_slices_is_summed_whole(cpu, precision):
    rng, depth, m = np.random.default_rng(0), 2 * SLICE_WORDS + 5, ModelBuilder()
    weights = small_integers(rng, (depth, 70), np.float32)
    program = guarded(m.build(m.MatMul(m.input("x", ["n", depth]), weights)), cpu, precision)
    for rows in (1, 7, 9, 50):
        x = small_integers(rng, (rows, depth), np.float32)
        np.testing.assert_array_equal(program.run({"n": rows}, [x])[0], x @ weights)


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
@pytest.mark.parametrize("cpu", TARGETS)
def test_bytes_of_several_slices_are_summed_exactly(cpu, left, right):
    rng, depth, m = np.random.default_rng(0), 4 * SLICE_WORDS + 7, ModelBuilder()
    weights = rng.integers(0, 256, (depth, 40), np.uint8).view(right)
    program = guarded(m.build(m.MatMulInteger(m.input("x", ["n", depth], left), weights)), cpu)
    for rows in (1, 6, 7, 21):
        x = rng.integers(0, 256, (rows, depth), np.uint8).view(left)
        expected = x.astype(np.int32) @ weights.astype(np.int32)
        np.testing.assert_array_equal(program.run({"n": rows}, [x])[0], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("seed", range(6))
def test_random_convolutions_read_their_windows_in_place(seed, dtype):
    """The first reads an image that is channels-first, and the second one that is channels-last."""
    rng, m = np.random.default_rng(seed), ModelBuilder()
    channels = int(rng.choice([1, 3, 8]))
    y = m.input("x", ["n", channels, "h", "w"], dtype)
    for filters, depth in ((12, channels), (40, 12)):
        size = rng.integers(1, 4, 2).tolist()
        layout = {name: rng.integers(1, 3, 2).tolist() for name in ("strides", "dilations")}
        weights = small_integers(rng, (filters, depth, *size), dtype)
        if dtype is np.uint8:
            y = m.Cast(m.ConvInteger(y, weights.view(np.int8), pads=[2] * 4, **layout), to=2)
        else:
            y = m.Conv(y, weights, normal(filters).round(), pads=[2] * 4, **layout)
    model = m.build(y)
    program = guarded(model, list(TARGETS)[seed % 2 * -1])
    for _ in range(3):
        sizes = dict(zip("nhw", rng.integers(1, (4, 20, 20)).tolist(), strict=True))
        x = small_integers(rng, (sizes["n"], channels, sizes["h"], sizes["w"]), dtype)
        np.testing.assert_array_equal(program.run(sizes, [x])[0], *oracle(model, {"x": x}))


def rectified_convolution(rng, channels):
    """Some of its weights are not finite, and must reach the sums even where they meet zeros."""
    m, size = ModelBuilder(), int(rng.choice([1, 3]))
    weights = small_integers(rng, (100, channels, size, size), np.float32)
    weights[40, 5], weights[97, -1] = np.inf, np.nan
    x = m.Relu(m.Transpose(m.input("x", ["n", "h", "w", channels]), perm=[0, 3, 1, 2]))
    return m.build(m.Conv(x, weights, pads=[size // 2] * 4, strides=[size // 2 + 1] * 2))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("channels", [64, 2 * SLICE_WORDS + 16])
@pytest.mark.parametrize("cpu", TARGETS)
def test_skipping_the_zeros_of_a_relu_changes_no_sum(cpu, channels, precision):
    rng = np.random.default_rng(len(cpu) + channels + len(precision))
    model = rectified_convolution(rng, channels)
    program = guarded(model, cpu, precision)
    assert any(each.name.startswith("nonzeros") for each in program._table.kernels)
    for share, shape in [(0.5, (1, 1, 1)), (0, (1, 7, 7)), (0.1, (2, 9, 19)), (1, (1, 3, 11))]:
        x = np.where(rng.random((*shape, channels)) < share, 1, -1).astype(np.float32)
        (actual,) = program.run(dict(zip("nhw", shape, strict=True)), [x])
        np.testing.assert_array_equal(actual, *oracle(model, {"x": x}))
