"""Graph scheduling on graphs small enough to reason about."""

from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.hardware.spec import KIB, STCP920
from npu.isa.tile import Space
from npu.runtime.programs.weightless import WeightlessModel
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle


def lowered(model, level, spec=STCP920, precision=None):
    return npu.compile(model, precision, level=level).lower({}, spec)


def peak_llb_bytes(program):
    return max(phase.occupancy.llb_bytes for phase in program.phases)


def convolutions(shape, gain=1.0):
    """Wide in the middle, so that only the intermediate tensors are large."""
    m = ModelBuilder()
    x = m.input("x", shape)
    for filters, channels, size in ((32, shape[1], 1), (32, 32, 3), (2, 32, 3)):
        weights = normal(filters, channels, size, size, scale=gain / size / channels**0.5)
        x = m.Relu(m.Conv(x, weights, pads=[size // 2] * 4))
    return m.build(x)


def test_one_large_image_stays_out_of_ddr_by_computing_halos_twice():
    model, feeds = convolutions([1, 2, 400, 300]), {"x": normal(1, 2, 400, 300)}
    whole, split = lowered(model, 1), lowered(model, 3)
    assert whole.ddr_bytes > 400 * 300 * 32 * 2 > split.ddr_bytes
    assert {group.split_axis for group in split.groups} == {"rows"}
    assert 1 < split.totals.macs / whole.totals.macs < 1.1
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))


def test_an_overflow_in_the_last_slice_is_noticed():
    model, x = convolutions([12, 2, 96, 96], gain=8), normal(12, 2, 96, 96)
    assert max(group.split_factor for group in lowered(model, 3, precision="fp16").groups) > 1
    session = npu.InferenceSession(model, "fp16", strict_fp16=True)
    session.run(None, {"x": x})
    x[-1, :, -1, -1] = 60_000
    with pytest.raises(npu.NpuError, match="FP16"):
        session.run(None, {"x": x})


def test_reordering_runs_the_hungrier_branch_first():
    m = ModelBuilder()
    x = m.input("x", [64, 32])
    kept = m.Softmax(m.MatMul(x, normal(32, 1024)))
    narrow = m.MatMul(m.Softmax(m.MatMul(x, normal(32, 4096))), normal(4096, 64))
    model = m.build(m.MatMul(m.Transpose(kept), narrow))
    kept_bytes = 64 * 1024 * np.float16().itemsize
    saved = peak_llb_bytes(lowered(model, 1)) - peak_llb_bytes(lowered(model, 3))
    assert saved >= kept_bytes


def test_a_result_replaces_the_residual_that_dies_with_it():
    m = ModelBuilder()
    x = m.MatMul(m.input("x", [128, 32]), normal(32, 1024, scale=0.2))
    narrow = m.MatMul(x, normal(1024, 32, scale=0.03))
    x = m.Add(m.MatMul(narrow, normal(32, 1024, scale=0.2)), x)
    model, feeds = m.build(m.MatMul(x, normal(1024, 8))), {"x": normal(128, 32)}
    assert peak_llb_bytes(lowered(model, 1, precision="fp16")) == 256 * KIB + 8 * KIB
    assert_close(npu.InferenceSession(model, level=1).run(None, feeds), oracle(model, feeds))


def test_a_worker_lowers_at_the_model_s_level(monkeypatch):
    monkeypatch.setattr(
        "npu.runtime.programs.weightless.make_program", lambda compiled, *_: compiled
    )
    compiled = WeightlessModel.of(npu.compile(convolutions([1, 2, 8, 8]), level=0)).make_program(
        None
    )
    groups = compiled.lower({}, STCP920).groups
    assert {tensor.scope for group in groups for tensor in group.tensors} == {Space.DDR}


@pytest.mark.parametrize("level", [-1, 4, "3", 2.0, True])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(npu.NpuError, match="the level must be 0, 1, 2 or 3"):
        npu.compile(convolutions([1, 2, 8, 8]), level=level)


def test_each_npc_keeps_its_rows_and_their_halos_in_l1(use_card):
    spec = replace(STCP920, llb_bytes_per_cycle=1, ddr_gb_per_s=1)
    use_card(spec)
    model, feeds = convolutions([1, 2, 256, 192]), {"x": normal(1, 2, 256, 192)}
    last = lowered(model, 3, spec).groups[-1]
    assert last.split_axis == "rows"
    assert [tensor.scope for tensor in last.tensors] == [Space.L1, Space.L1, Space.DDR]
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))
