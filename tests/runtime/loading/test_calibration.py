"""From a float model and samples to INT8."""

import numpy as np
import pytest

import npu
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.runtime.load import load_model
from npu.runtime.loading.calibration import best_range, histogram
from tests.support.onnx_models import (
    ModelBuilder,
    embedding,
    normal,
    oracle,
    relative_error,
    small_classifier,
)
from tests.support.quantisers import int8_share

SAMPLES, FEEDS = normal(24, 3, 8, 8, seed=1), {"x": normal(2, 3, 8, 8, seed=2)}


def error_of(compiled, model, feeds, **settings):
    (actual,) = npu.InferenceSession(compiled, **settings).run(None, feeds)
    return relative_error(actual, oracle(model, feeds)[0])


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_a_calibrated_model_is_saved_and_loaded_like_any(tmp_path, executor):
    np.savez(tmp_path / "samples.npz", x=SAMPLES)
    model, path = small_classifier(), tmp_path / "model.stcm"
    compiled = npu.compile(model, "int8", {"x": (2, 3, 8, 8)}, calibration=tmp_path / "samples.npz")
    compiled.save(path)
    assert error_of(path, model, FEEDS, precision="int8", executor=executor) < 0.03
    assert int8_share(path, FEEDS) == 1
    assert keeps_rows_independent(compiled.graph)


@pytest.mark.parametrize(
    "samples",
    [{"x": SAMPLES.reshape(12, 2, 3, 8, 8)}, [{"x": SAMPLES[:4]}, {"x": SAMPLES[4:]}]],
    ids=["stacked", "listed"],
)
def test_the_same_samples_give_the_same_model_however_they_are_given(samples):
    model = small_classifier(batch=2)
    one, other = (npu.compile(model, "int8", calibration=x) for x in (samples, {"x": SAMPLES}))
    assert str(one.graph) == str(other.graph)


def test_each_channel_has_its_own_scale():
    m = ModelBuilder()
    sizes = np.geomspace(1e-7, 1e3, 40, dtype=np.float32)
    model = m.build(m.MatMul(m.input("x", ["n", 64]), normal(64, 40) * sizes))
    compiled = npu.compile(model, "int8", calibration={"x": normal(50, 64, seed=1) + 1})
    feeds = {"x": normal(50, 64, seed=2) + 1}
    (actual,), (expected,) = npu.InferenceSession(compiled).run(None, feeds), oracle(model, feeds)
    assert max(map(relative_error, actual.T, expected.T)) < 0.03


def test_a_table_before_a_quantised_product_is_still_stored_in_fp16():
    m = ModelBuilder()
    rows = m.Gather(normal(3000, 32), m.input("ids", ["n"], np.int64))
    model = m.build(m.MatMul(rows, normal(32, 32)))
    compiled = npu.compile(model, "int8", calibration={"ids": np.arange(100)})
    assert len(compiled.weights) < 3000 * 32 * 2.1


def test_a_range_clips_a_rare_outlier_and_covers_the_rest():
    values = np.abs(normal(4_000_000))
    values[0] = 100
    low, high = best_range(histogram(values))
    assert low == 0
    assert values[1:].max() < high < 50


def test_nodes_to_keep_and_inputs_that_were_all_zero_stay_floats():
    m = ModelBuilder()
    x, state = m.input("x", [1, 32]), m.input("state", [1, 32])
    products = [m.MatMul(a, normal(32, 32), name=n) for a, n in ((x, "a"), (state, "b"))]
    model = m.build(m.Sum(*products, m.MatMul(x, normal(32, 32, seed=1))))
    samples = {"x": normal(200, 32), "state": np.zeros((200, 32), np.float32)}
    compiled = npu.compile(model, "int8", keep_fp32=["a"], calibration=samples)
    feeds = {"x": normal(1, 32, seed=3), "state": normal(1, 32, seed=4)}
    assert int8_share(compiled, feeds) == 1 / 3
    assert error_of(compiled, model, feeds) < 0.02


def test_products_around_a_branch_are_quantised_and_those_inside_it_are_not():
    m = ModelBuilder()
    x = m.MatMul(m.input("x", ["n", 16]), normal(16, 16), name="before")
    y = m.If(
        m.Greater(m.ReduceSum(x, keepdims=0), 0.0),
        then_branch=m.subgraph(lambda g: [g.MatMul(x, normal(16, 16, seed=1, scale=0.25))]),
        else_branch=m.subgraph(lambda g: [g.Neg(x)]),
    )
    model = m.build(m.MatMul(y, normal(16, 16, seed=2), name="after"))
    compiled = npu.compile(model, "int8", calibration={"x": normal(200, 16)})
    in_bytes = {x.origin for x in compiled.graph.nodes if x.dtype == "uint8"}
    assert in_bytes == {"before", "after"}
    for sign in (1, -1):
        assert error_of(compiled, model, {"x": sign * normal(5, 16, seed=3)}) < 0.04


@pytest.mark.parametrize(
    ("precision", "samples", "message"),
    [
        ("int8", None, "int8 needs samples.*--calibration"),
        (None, {"x": SAMPLES}, "calibration is for the precision int8"),
        ("int8", "missing.npz", "calibration: cannot read missing.npz"),
        ("int8", SAMPLES, "calibration: give a path"),
        ("int8", [], "calibration: there are no samples"),
        ("int8", {"x": SAMPLES[:0]}, "calibration: there are no samples"),
        ("int8", {"image": SAMPLES}, 'calibration: unknown input "image"'),
        ("int8", {"x": SAMPLES[:, :2]}, r"calibration: input \"x\": expected FP32 \[batch,3,8,8\]"),
        ("int8", {"x": SAMPLES.astype(np.float64)}, "calibration: input .* got FP64"),
        ("int8", {"x": SAMPLES * np.nan}, 'node "conv0" an input that is infinite or NaN'),
    ],
)
def test_samples_that_are_missing_or_do_not_fit_are_refused(precision, samples, message):
    with pytest.raises(npu.NpuError, match=message):
        npu.compile(small_classifier(), precision, calibration=samples)


def test_a_model_with_nothing_to_quantise_gets_a_warning(caplog):
    npu.compile(embedding(), "int8", calibration={"ids": np.arange(3)})
    assert "no product of float weights" in caplog.text


def test_a_compiled_model_cannot_be_calibrated_again():
    compiled = npu.compile(small_classifier(), "int8", calibration={"x": SAMPLES})
    with pytest.raises(npu.NpuError, match="give its ONNX file"):
        npu.compile(compiled, "int8", calibration={"x": SAMPLES})


@pytest.mark.parametrize("executor", ["jit", "reference"])
@pytest.mark.parametrize("width", [1, 21, 64])
def test_clipped_activations_are_counted_and_many_get_one_warning(caplog, executor, width):
    m = ModelBuilder()
    model = m.build(m.MatMul(m.Add(m.input("x", ["n", width]), 5.0), normal(width, 4)))
    samples = np.linspace(-6, 6, 50 * width, dtype=np.float32).reshape(50, width)
    loaded = load_model(npu.compile(model, "int8", calibration={"x": samples}), executor=executor)
    x = samples / 2
    loaded.run({"x": x})
    assert (loaded.guard.clipped, loaded.guard.quantised, caplog.text) == (0, x.size, "")
    x[:2], x[-1] = 20, -20
    for _ in range(2):
        loaded.run({"x": x})
    assert (loaded.guard.clipped, loaded.guard.quantised) == (2 * 3 * width, 3 * x.size)
    (warning,) = caplog.records
    assert "6.0% of a run's activations" in warning.getMessage()
