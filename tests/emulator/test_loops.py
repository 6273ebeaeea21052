"""The JIT runs a looped program as the reference interpreter runs it unrolled, on every CPU."""

import numpy as np
import pytest

import npu
from npu.emulator.jit.llvm.target import host_target
from npu.emulator.jit.looped.table import LoopTable
from npu.hardware.spec import STCP920
from npu.isa.looped.layout import Layout
from npu.isa.looped.registers import Registers
from npu.isa.looped.unrolling import unrolled
from tests.emulator.conftest import TARGETS
from tests.support.guarded_launches import GuardedProgram
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.programs import interpreted


def network():
    """A convolution that may use Winograd's method, a depthwise one, attention, and bytes."""
    m = ModelBuilder()
    x = m.input("x", [1, 16, "h", "w"])
    for seed, size in enumerate((1, 3, 1)):
        weights = normal(16, 16, size, size, seed=seed, scale=0.25 / size)
        x = m.Relu(m.Conv(x, weights, pads=[size // 2] * 4))
    x = m.Conv(x, normal(16, 1, 3, 3, scale=0.3), group=16, pads=[1] * 4)
    x = m.MatMul(
        m.Softmax(m.MatMul(m.Transpose(x, perm=[0, 1, 3, 2]), x)), m.Transpose(x, perm=[0, 1, 3, 2])
    )
    codes = m.input("codes", ["h", "w"], np.uint8)
    return m.build(x, m.MatMulInteger(codes, m.Cast(m.Transpose(codes), to=3)))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 5e-3), ("fp32", 1e-5)])
@pytest.mark.parametrize("cpu", TARGETS)
def test_jobs_agree_with_trips_at_lengths_around_their_blocks(cpu, precision, tolerance):
    compiled = npu.compile(network(), precision)
    program = compiled.lower_looped(None, STCP920)
    guarded = GuardedProgram(program, compiled.weights, TARGETS[cpu])
    for h, w in [(1, 1), (3, 6), (9, 7), (17, 35)]:
        codes = np.random.default_rng(0).integers(0, 256, (h, w), np.uint8)
        sizes, inputs = {"h": h, "w": w}, [normal(1, 16, h, w), codes]
        floats, sums = guarded.run(sizes, inputs)
        expected = interpreted(unrolled(program, sizes), compiled.weights, inputs)
        np.testing.assert_allclose(floats, expected[0], 0, tolerance * np.abs(expected[0]).max())
        np.testing.assert_array_equal(sums, expected[1], strict=True)


@pytest.mark.parametrize(("precision", "is_used"), [("fp16", True), ("fp32", False)])
def test_winograd_s_method_is_used_only_where_it_is_allowed(precision, is_used):
    program, registers = npu.compile(network(), precision).lower_looped(None, STCP920), Registers()
    table = LoopTable(program, host_target(), registers, Layout(program, registers))
    assert any(each.name.startswith("transform") for each in table.kernels) is is_used
