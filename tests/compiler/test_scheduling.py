"""Graph scheduling on graphs small enough to reason about."""

import pytest

import npu
from npu.hardware.spec import STCP920
from npu.isa.tile import Space
from npu.runtime.outline import Outline
from tests.onnx_models import ModelBuilder, assert_close, normal, oracle
from tests.test_random_graphs import TINY_CARD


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


def test_an_overflow_in_the_last_piece_is_noticed(use_card):
    use_card(TINY_CARD)
    model, x = convolutions([12, 2, 16, 16], gain=8), normal(12, 2, 16, 16)
    assert max(group.split_factor for group in lowered(model, 3, TINY_CARD).groups) > 1
    session = npu.InferenceSession(model, strict_fp16=True)
    session.run(None, {"x": x})
    x[-1, :, -1, -1] = 60_000
    with pytest.raises(npu.NpuError, match="FP16"):
        session.run(None, {"x": x})


def test_a_worker_lowers_at_the_model_s_level(monkeypatch):
    monkeypatch.setattr("npu.runtime.outline.make_executable", lambda compiled, *_: compiled)
    compiled = Outline.of(npu.compile(convolutions([1, 2, 8, 8]), level=0)).make_executable(None)
    groups = compiled.lower({}, STCP920).groups
    assert {tensor.scope for group in groups for tensor in group.tensors} == {Space.DDR}


@pytest.mark.parametrize("level", [-1, 4, "3", 2.0, True])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(npu.NpuError, match="the level must be 0, 1, 2 or 3"):
        npu.compile(convolutions([1, 2, 8, 8]), level=level)
