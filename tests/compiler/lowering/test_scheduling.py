"""Graph scheduling on graphs small enough to reason about."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import npu
from npu.emulator.timing.simulation import simulate
from npu.hardware.spec import KIB, STCP920
from npu.isa.tile import Space
from npu.runtime.programs.weightless import WeightlessModel
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle
from tests.support.optimal_scopes import traffic_beside_the_optimum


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


def transformer(width=256, layers=2):
    m = ModelBuilder()
    x = m.input("x", ["batch", "tokens", width])

    def dense(x, depth, columns):
        return m.MatMul(x, normal(depth, columns, seed=len(m._nodes), scale=depth**-0.5))

    for _ in range(layers):
        heads = (m.Reshape(dense(x, width, width), [0, 0, -1, 32]) for _ in range(3))
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        q, k, v = (m.Transpose(h, perm=order) for h, order in zip(heads, orders, strict=True))
        mixed = m.Transpose(m.MatMul(m.Softmax(m.MatMul(q, k)), v), perm=[0, 2, 1, 3])
        x = m.Add(x, dense(m.Reshape(mixed, [0, 0, width]), width, width))
        x = m.LayerNormalization(x, np.ones(width, np.float32))
        x = m.Add(x, dense(m.Relu(dense(x, width, 4 * width)), 4 * width, width))
    return m.build(x)


# The STCP920 at a quarter of its memory, so that a small model spills as a large one would.
QUARTER_CARD = replace(
    STCP920, llb_bytes=2048 * KIB, l1_data_bytes=256 * KIB, l1_weight_bytes=64 * KIB
)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [100, 256])
def test_no_batch_takes_longer_than_a_larger_one_or_than_its_parts(tokens):
    compiled, cycles = npu.compile(transformer(), "fp16"), {}
    for batch in range(1, 11):
        program = compiled.lower({"batch": batch, "tokens": tokens}, QUARTER_CARD, host=None)
        cycles[batch] = simulate(program).cycles
    assert max(group.split_factor for group in program.groups) > 1
    for smaller, larger in combinations(cycles, 2):
        assert cycles[smaller] <= 1.05 * cycles[larger]
        assert cycles[larger] <= 1.05 * (cycles[smaller] + cycles[larger - smaller])


@pytest.mark.parametrize(("batch", "tokens"), [(3, 256), (9, 100), (16, 128)])
def test_memory_scopes_are_close_to_the_optimum(batch, tokens):
    compiled, sizes = npu.compile(transformer(), "fp16"), {"batch": batch, "tokens": tokens}
    pairs = list(traffic_beside_the_optimum(lambda: compiled.lower(sizes, QUARTER_CARD, host=None)))
    assert pairs
    for ours, least in pairs:
        assert least * (1 - 1e-6) <= ours <= 1.05 * least


@pytest.mark.usefixtures("scheduled")
def test_a_batch_that_spills_runs_in_uneven_slices_with_its_tensors_on_the_chip(use_card):
    use_card(QUARTER_CARD)
    model, feeds = transformer(), {"x": normal(7, 128, 256)}
    program = npu.compile(model).lower({"batch": 7, "tokens": 128}, QUARTER_CARD)
    (group,) = program.groups
    assert (group.split_axis, bool(7 % group.split_factor)) == ("batch", True)
    assert [tensor.scope for tensor in group.tensors].count(Space.DDR) == 1
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))


@pytest.mark.usefixtures("scheduled")
def test_products_with_their_weights_on_the_left_are_sliced_by_the_batch(use_card):
    use_card(QUARTER_CARD)
    m = ModelBuilder()
    x = m.input("x", [64, 64, 256])
    for seed in range(4):
        x = m.Relu(m.MatMul(normal(64, 64, seed=seed, scale=0.2), x))
    model, feeds = m.build(x), {"x": normal(64, 64, 256)}
    (group,) = npu.compile(model).lower({}, QUARTER_CARD).groups
    assert group.split_axis == "batch"
    assert [tensor.scope for tensor in group.tensors].count(Space.DDR) == 1
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))
