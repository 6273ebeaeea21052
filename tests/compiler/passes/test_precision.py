"""Nothing is rounded by default, and FP16 keeps a model's meaning."""

import logging

import numpy as np
import pytest

import npu
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Elementwise, Input
from npu.isa.dtypes import DType
from tests.support.onnx_models import (
    ModelBuilder,
    assert_close,
    normal,
    oracle,
    relative_error,
    two_convolutions,
)
from tests.support.overflowing import LARGE, SMALL, decomposed_layer_norm, residual_network

LOWEST = np.finfo(np.float32).min


@pytest.fixture
def checked(caplog):
    """Check the answers, and that they needed no second run. Gives the FP16 share of the MME."""

    def check(model, **feeds):
        compiled = npu.compile(model, "fp16")
        assert_close(npu.InferenceSession(compiled).run(None, feeds), oracle(model, feeds), "fp16")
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
    session = npu.InferenceSession(model, "fp16", executor=executor)
    feeds = {"x": np.abs(normal(8, 16, scale=200))}
    for _ in range(2):
        assert_close(session.run(None, feeds), oracle(model, feeds), "fp16")
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert '"grows" overflows FP16' in record.getMessage()


def test_an_input_beyond_fp16_is_copied_as_it_is(caplog):
    m = ModelBuilder()
    model = m.build(m.MatMul(stored(m, m.input("pixels", [8, 8])), np.eye(8, dtype=np.float32)))
    pixels = normal(8, 8, scale=1e6)
    (found,) = npu.InferenceSession(model, "fp16").run(None, {"pixels": pixels})
    np.testing.assert_array_equal(found, pixels)
    assert not caplog.records


def test_a_decomposed_layer_norm_squares_in_fp32():
    model, feeds = decomposed_layer_norm(), {"x": normal(4, 32, scale=800)}
    outputs = npu.InferenceSession(model, "fp16", strict_fp16=True).run(None, feeds)
    assert_close(outputs, oracle(model, feeds), "fp16")


def test_an_overflow_that_a_later_node_would_absorb_is_noticed():
    m = ModelBuilder()
    x = m.input("x", [8, 16])
    sums = m.MatMul(m.Mul(x, x, name="square"), np.ones((16, 1), np.float32))
    model = m.build(m.Div(x, m.Sqrt(sums)))
    with pytest.raises(npu.NpuError, match='"square" overflows'):
        npu.InferenceSession(model, "fp16", strict_fp16=True).run(None, {"x": normal(8, 16) + 795})


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_a_residual_that_overflows_is_named_not_the_product_fused_with_it(caplog, executor):
    model = residual_network()
    outputs = npu.InferenceSession(model, "fp16", executor=executor).run(None, LARGE)
    assert_close(outputs, oracle(model, LARGE), "fp16")
    assert 'node "residual" overflows FP16' in caplog.text


def test_a_batch_norm_that_overflows_is_named_though_it_is_folded(caplog):
    m = ModelBuilder()
    x, ones = m.Conv(m.input("x", [1, 2, 4, 4]), normal(2, 2, 1, 1)), np.ones(2, np.float32)
    x = m.BatchNormalization(x, ones * 1e3, ones, ones, ones, name="norm")
    session = npu.InferenceSession(m.build(m.Conv(x, normal(2, 2, 1, 1))), "fp16")
    session.run(None, {"x": normal(1, 2, 4, 4, scale=1e3)})
    assert 'node "norm" overflows FP16' in caplog.text


def test_a_strict_session_refuses_each_overflow_and_stays_in_fp16(caplog):
    session = npu.InferenceSession(residual_network(), "fp16", strict_fp16=True)
    (before,) = session.run(None, SMALL)
    for _ in range(2):
        with pytest.raises(npu.NpuError, match='node "residual" overflows FP16'):
            session.run(None, LARGE)
    np.testing.assert_array_equal(session.run(None, SMALL)[0], before)
    assert not caplog.records


def test_an_overflow_changes_no_later_run():
    session = npu.InferenceSession(residual_network(), "fp16")
    (before,) = session.run(None, SMALL)
    session.run(None, LARGE)
    np.testing.assert_array_equal(session.run(None, SMALL)[0], before)
    assert relative_error(before, oracle(residual_network(), SMALL)[0]) > 1e-4  # It is in FP16.


def test_an_overflow_repeats_all_the_programs_of_a_run():
    m = ModelBuilder()
    large = m.MatMul(m.input("x", ["n", 16]), normal(16, 16, scale=100))
    rows = m.Compress(large, m.input("wanted", ["n"], bool), axis=0)
    model = m.build(m.MatMul(large, normal(16, 4)), m.MatMul(rows, normal(16, 4)))
    feeds = {"x": normal(4, 16, scale=1e3), "wanted": np.arange(4) != 1}
    outputs = npu.InferenceSession(model, "fp16").run(None, feeds)
    assert_close(outputs, oracle(model, feeds), "fp16")


def test_by_default_no_tensor_is_rounded_and_no_product_is_approximate():
    compiled = npu.compile(two_convolutions(2))  # No padding, whose zeros are stored in FP16.
    assert compiled.precision == "fp32"
    (program,) = compiled.programs
    tiles = [tile for each in program.instructions() for tile in (each.target, *each.reads)]
    assert {tile.dtype for tile in tiles} == {DType.FP32}
    assert not any(getattr(each, "approximate", False) for each in program.instructions())


def test_by_default_weights_are_stored_narrow_only_if_that_loses_nothing():
    def compiled(weights):
        m = ModelBuilder()
        return npu.compile(m.build(m.MatMul(m.input("x", [256, 256]), weights)))

    exact = normal(256, 32).astype(np.float16).astype(np.float32)
    inexact = exact.copy()
    inexact[-1, -1] = 0.1
    for weights, size_bytes in ((exact, exact.nbytes // 2), (inexact, exact.nbytes)):
        assert len(compiled(weights).weights) == size_bytes
        session = npu.InferenceSession(compiled(weights))
        (found,) = session.run(None, {"x": np.eye(256, dtype=np.float32)})
        np.testing.assert_array_equal(found, weights)


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_a_rounded_tensor_is_rounded_also_where_it_joins_an_exact_one(executor):
    m = ModelBuilder()
    x, identity = m.input("x", [4, 8]), np.eye(8, dtype=np.float32)
    joined = m.Concat(m.MatMul(x, identity), x, axis=0)
    session = npu.InferenceSession(m.build(m.MatMul(joined, identity)), "fp16", executor=executor)
    x = normal(4, 8)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.r_[x.astype(np.float16), x])


@pytest.mark.parametrize("activation", ["LeakyRelu", "Elu", "Softplus"])
def test_an_activation_that_is_written_with_a_comparison_is_no_decision(checked, activation):
    m = ModelBuilder()
    x = m.Tanh(m.input("x", [8, 16]))
    for layer in range(3):
        x = m.node(activation, m.MatMul(x, normal(16, 16, seed=layer, scale=0.25)))
    assert checked(m.build(x), x=normal(8, 16)) == 1


@pytest.mark.parametrize(("ending", "allowed"), [("Relu", [True, False]), ("Sign", [False] * 2)])
def test_winograd_is_allowed_only_where_no_decision_depends_on_it(ending, allowed):
    m = ModelBuilder()
    x = m.Tanh(m.input("x", [1, 32, 8, 8]))
    for _ in allowed:
        x = m.Conv(x, normal(32, 32, 3, 3), pads=[1] * 4)
    graph = npu.compile(m.build(m.node(ending, x)), "fp16").graph
    assert [x.op.approximate for x in graph.nodes if isinstance(x.op, Contract)] == allowed


@pytest.mark.parametrize("executor", ["jit", "reference"])
@pytest.mark.parametrize("rows", [1, "n"])
def test_an_output_stays_fp32_when_its_operator_turns_out_to_do_nothing(executor, rows):
    m = ModelBuilder()
    hidden = m.Relu(m.MatMul(m.input("x", [rows, 32]), normal(32, 32)))
    model = m.build(m.CumSum(hidden, 0), m.MatMul(hidden, normal(32, 8)))
    compiled, feeds = npu.compile(model, "fp16"), {"x": normal(1, 32)}
    assert next(iter(compiled.graph.outputs.values())).inputs[0].half
    outputs = npu.InferenceSession(compiled, executor=executor).run(None, feeds)
    assert [each.dtype for each in outputs] == [np.float32] * 2
    assert_close(outputs, oracle(model, feeds), "fp16")


@pytest.mark.parametrize("half", [False, True])
def test_no_rewrite_changes_the_stored_type_of_an_output(half):
    x = Node.make(Input("x", DType.FP32, (4,)), half=not half)
    graph = Graph((x,), {"y": Node.make(Elementwise("neg"), (x,), half=half)})
    bypassed = graph.rewrite(lambda node, inputs: inputs[0] if inputs else node)
    assert bypassed.outputs["y"].stored_type() is graph.outputs["y"].stored_type()
