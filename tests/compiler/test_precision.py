"""FP16 storage keeps a model's meaning."""

import logging

import numpy as np
import pytest

import npu
from tests.onnx_models import ModelBuilder, assert_close, normal, oracle
from tests.overflowing import LARGE, SMALL, decomposed_layer_norm, residual_network

LOWEST = np.finfo(np.float32).min


@pytest.fixture
def checked(caplog):
    """Check the answers, and that they needed no second run. Gives the FP16 share of the MME."""

    def check(model, **feeds):
        compiled = npu.compile(model)
        assert_close(npu.InferenceSession(compiled).run(None, feeds), oracle(model, feeds))
        assert not caplog.records
        totals = compiled.programs[0].totals
        return totals.fp16_macs / (totals.macs or 1)

    return check


def stored(m, x):
    """A tensor that no later expression can take into its registers."""
    return m.Slice(m.Concat(x, x, axis=0), [0], [8], [0])


def test_a_mask_beyond_fp16_keeps_its_meaning_and_ends_at_the_softmax(checked):
    m = ModelBuilder()
    mask = stored(m, m.Mul(m.Sub(1.0, m.input("keep", [8, 16])), LOWEST))
    weights = m.Softmax(stored(m, m.Add(m.input("x", [8, 16]), mask)))
    keep = (normal(8, 16, seed=1) > 0).astype(np.float32)
    keep[3] = 0  # With infinities for a mask, this row would be NaN.
    assert checked(m.build(m.MatMul(weights, normal(16, 4))), keep=keep, x=normal(8, 16)) == 1


def test_an_epsilon_below_fp16_still_guards_a_division_and_ends_there(checked):
    m = ModelBuilder()
    x = m.input("x", [8, 16])
    y = m.Div(x, stored(m, m.Add(m.Abs(x), 1e-12)))
    assert checked(m.build(m.MatMul(y, normal(16, 4))), x=np.maximum(normal(8, 16), 0)) == 1


def test_a_clamp_at_the_limits_of_fp32_changes_nothing(checked):
    m = ModelBuilder()
    y = m.Clip(m.input("x", [8, 16]), LOWEST, -LOWEST)
    assert checked(m.build(m.MatMul(y, normal(16, 4))), x=normal(8, 16)) == 1


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_weights_and_factors_beyond_fp16_stay_fp32(checked, scale):
    m = ModelBuilder()
    x = m.input("x", [8, 16])
    outputs = stored(m, m.MatMul(x, normal(16, 4, scale=scale))), stored(m, m.Mul(x, scale))
    checked(m.build(*(m.Neg(each) for each in outputs)), x=normal(8, 16))


def test_floats_that_become_indices_stay_exact(checked):
    m = ModelBuilder()
    positions = m.Cast(stored(m, m.Add(m.input("x", [8]), 1.0)), to=7)
    checked(m.build(positions), x=np.arange(4096, 4104, dtype=np.float32))


def test_a_long_mean_is_summed_in_fp32(checked):
    m = ModelBuilder()
    checked(m.build(m.ReduceMean(m.Abs(m.input("x", [300_007])))), x=normal(300_007, scale=50))


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_an_overflow_gets_a_right_answer_and_one_warning_that_names_the_node(caplog, executor):
    m = ModelBuilder()
    large = m.MatMul(m.input("x", [8, 16]), normal(16, 16, scale=100), name="grows")
    model = m.build(m.Sigmoid(m.MatMul(large, normal(16, 4, scale=1e-4))))
    session = npu.InferenceSession(model, executor=executor)
    feeds = {"x": np.abs(normal(8, 16, scale=200))}
    for _ in range(2):
        assert_close(session.run(None, feeds), oracle(model, feeds))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert '"grows" overflows FP16' in record.getMessage()


def test_an_input_that_overflows_is_named(caplog):
    m = ModelBuilder()
    model = m.build(m.Neg(stored(m, m.input("pixels", [8]))))
    feeds = {"pixels": normal(8, scale=1e6)}
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))
    assert '"pixels" overflows FP16' in caplog.text


def test_a_decomposed_layer_norm_squares_in_fp32():
    model, feeds = decomposed_layer_norm(), {"x": normal(4, 32, scale=800)}
    outputs = npu.InferenceSession(model, strict_fp16=True).run(None, feeds)
    assert_close(outputs, oracle(model, feeds))


def test_an_overflow_that_a_later_node_would_absorb_is_noticed():
    m = ModelBuilder()
    x = m.input("x", [8, 16])
    model = m.build(m.Div(x, m.Sqrt(stored(m, m.Mul(x, x, name="square")))))
    with pytest.raises(npu.NpuError, match='"square" overflows'):
        npu.InferenceSession(model, strict_fp16=True).run(None, {"x": normal(8, 16) + 795})


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_a_residual_that_overflows_is_named_not_the_product_fused_with_it(caplog, executor):
    model = residual_network()
    outputs = npu.InferenceSession(model, executor=executor).run(None, LARGE)
    assert_close(outputs, oracle(model, LARGE))
    assert 'node "residual" overflows FP16' in caplog.text


def test_a_batch_norm_that_overflows_is_named_though_it_is_folded(caplog):
    m = ModelBuilder()
    x, ones = m.Conv(m.input("x", [1, 2, 4, 4]), normal(2, 2, 1, 1)), np.ones(2, np.float32)
    x = m.BatchNormalization(x, ones * 1e3, ones, ones, ones, name="norm")
    session = npu.InferenceSession(m.build(m.Conv(x, normal(2, 2, 1, 1))))
    session.run(None, {"x": normal(1, 2, 4, 4, scale=1e3)})
    assert 'node "norm" overflows FP16' in caplog.text


def test_a_strict_session_refuses_each_overflow_and_stays_in_fp16(caplog):
    session = npu.InferenceSession(residual_network(), strict_fp16=True)
    (before,) = session.run(None, SMALL)
    for _ in range(2):
        with pytest.raises(npu.NpuError, match='node "residual" overflows FP16'):
            session.run(None, LARGE)
    np.testing.assert_array_equal(session.run(None, SMALL)[0], before)
    assert not caplog.records
