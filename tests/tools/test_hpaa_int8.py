"""`stc hpaa` on calibrated and quantised models, and with the vendor's FP16 sums."""

import json
import os
import re
from functools import partial

import numpy as np
import onnx
import pytest
import typer
from onnxruntime import quantization
from typer.testing import CliRunner

import npu
from npu.compiler.frontend.tensors import OnnxModel
from npu.compiler.ir.primitives import Contract
from npu.hardware.access.holder import held_clusters
from npu.runtime.loading.calibration import observe_ranges
from npu.tools.hpaa.analysis import analyse
from npu.tools.hpaa.command import hpaa
from npu.tools.hpaa.fix import find_fix
from npu.tools.hpaa.fp16_sums import Fp16Sums
from npu.tools.hpaa.subject import Method
from tests.support.onnx_models import ModelBuilder, normal, oracle, relative_error
from tests.support.quantisers import int8_oracle, quantise_statically

SAMPLES = {"x": normal(8, 3, 8, 8)}
HELD_OUT = {"x": normal(4, 3, 8, 8, seed=1)}


def network(activation=lambda m, x: m.Relu(x)):
    m = ModelBuilder()
    x = m.Conv(m.input("x", ["n", 3, 8, 8]), normal(8, 3, 3, 3), pads=[1] * 4, name="first")
    x = m.Conv(activation(m, x), normal(8, 8, 3, 3, scale=0.2), pads=[1] * 4, name="second")
    x = m.Flatten(m.MaxPool(m.Relu(x), kernel_shape=[2, 2], strides=[2, 2]))
    return onnx.shape_inference.infer_shapes(m.build(m.MatMul(x, normal(128, 16), name="head")))


def report_on(model, feeds, kept=(), tolerance=0.1, **method):
    return analyse(OnnxModel(model), feeds, kept, tolerance, (), Method(**method))


def calibrated(samples):
    return {"int8": True, "calibration": partial(observe_ranges, samples)}


def replayed_error(report):
    return next(iter(report.nodes[-1].tensors.values())).error.relative


def test_a_calibrated_model_is_replayed_with_the_real_programs_error():
    session = npu.InferenceSession(npu.compile(network(), "int8", calibration=SAMPLES))
    error = relative_error(session.run(None, HELD_OUT)[0], oracle(network(), HELD_OUT)[0])
    report = report_on(network(), HELD_OUT, **calibrated(SAMPLES))
    assert report.outputs["head:0"].relative == pytest.approx(error, rel=1e-3)
    assert replayed_error(report) == pytest.approx(error, rel=0.05)
    assert [node.name for node in report.nodes if node.own_error] == ["first", "second", "head"]
    assert (report.is_sound, report.int8_share) == (True, 1)


def test_clipped_values_are_counted_over_all_runs_and_blamed():
    m = ModelBuilder()
    model = m.build(m.MatMul(m.input("x", ["n", 16]), normal(16, 16), name="product"))
    ramp = np.linspace(-1, 1, 20 * 16, dtype=np.float32).reshape(20, 16)
    wild = ramp / 2
    wild[::2, 3], wild[19, :2] = 9, -9
    report = report_on(model, {"x": wild}, **calibrated({"x": ramp}))
    assert report.clipping == (12, wild.size)
    assert [(node.name, node.cause) for node in report.starts] == [("product", "clipping")]
    assert not report.is_sound


def test_a_fix_leaves_out_the_product_whose_input_has_outliers():
    m = ModelBuilder()
    scales = np.float32([300, *[1] * 15])
    x = m.Mul(m.MatMul(m.input("x", ["n", 16]), normal(16, 16)), scales)
    x = m.MatMul(x, normal(16, 16, seed=1) / scales[:, None], name="spoilt")
    model, feeds = m.build(m.MatMul(x, normal(16, 16, seed=2))), {"x": normal(8, 16)}
    judge = partial(report_on, model, feeds, **calibrated(feeds))
    assert find_fix(judge(), (), judge)[0] == ["spoilt"]
    fixed = npu.compile(model, "int8", calibration=feeds, keep_fp32=["spoilt"])
    (found,) = npu.InferenceSession(fixed).run(None, feeds)
    assert relative_error(found, oracle(model, feeds)[0]) < 0.1


def statically(form, **settings):
    settings["quant_format"] = quantization.QuantFormat[form]
    return lambda *paths: quantise_statically(*paths, [SAMPLES], **settings)


QUANTISERS = {
    "qdq": statically("QDQ", per_channel=True),
    "qlinear": statically("QOperator", activation_type=quantization.QuantType.QUInt8),
    "dynamic": partial(quantization.quantize_dynamic, weight_type=quantization.QuantType.QUInt8),
}


@pytest.fixture
def quantised(tmp_path, monkeypatch):
    def make(model, name="qdq"):
        onnx.save(model, "float.onnx")
        QUANTISERS[name]("float.onnx", "int8.onnx")
        return onnx.load("int8.onnx")

    monkeypatch.chdir(tmp_path)
    return make


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_quantised_model_is_judged_against_its_original_or_its_own_floats(quantised, name):
    original = network(lambda m, x: m.Clip(x, 0.0, 6.0))  # The static quantisers drop the Clip.
    model, feeds = quantised(original, name), {"x": SAMPLES["x"][:4]}
    error = relative_error(int8_oracle(model, feeds)[0], oracle(original, feeds)[0])
    whole = report_on(model, feeds, int8=True, reference=OnnxModel(original))
    assert whole.outputs["head:0"].relative == pytest.approx(error, rel=0.05)

    alone = report_on(model, feeds, int8=True)
    of_activations = alone.outputs["head:0"].relative
    assert error / 4 < of_activations < error * 1.2
    assert replayed_error(alone) == pytest.approx(of_activations, rel=0.05)
    assert alone.clipping.quantised > feeds["x"].size
    assert alone.clipping.share < 1e-3


def test_a_quantiser_has_the_error_and_the_clipping_of_its_definition():
    m = ModelBuilder()
    parameters = np.float32(0.02), np.uint8(100)
    steps = m.QuantizeLinear(m.input("x", [8, 50]), *parameters)
    x = normal(8, 50, scale=2)
    report = report_on(m.build(m.DequantizeLinear(steps, *parameters)), {"x": x}, int8=True)
    rounded = np.rint(x / parameters[0])
    kept = np.clip(rounded, -100, 155)
    assert report.nodes[0].clipping == ((kept != rounded).sum(), 400)
    assert report.nodes[0].own_error == pytest.approx(relative_error(kept * parameters[0], x), 1e-4)


def summed_in_fp16(left, right):
    left, right = left.astype(np.float16), right.astype(np.float16)
    sums = np.zeros((2, *left.shape[:-1], right.shape[-1]), np.float16)
    with np.errstate(all="ignore"):
        for depth in range(left.shape[-1]):
            sums[depth % 2] += left[..., depth, None] * right[..., depth, None, :]
        return (sums[0] + sums[1]).astype(np.float32)


@pytest.mark.parametrize(("depth", "scale"), [(1, 1), (77, 1), (77, 1e-3), (77, 80)])
def test_fp16_sums_have_the_bits_of_two_fp16_accumulators(depth, scale, caplog):
    left, right = normal(3, 5, depth, scale=scale), normal(3, depth, 19, seed=1, scale=scale)
    found = Fp16Sums(held_clusters(os.environ)[0]).product(Contract(batch_rank=1), left, right)
    np.testing.assert_array_equal(found, summed_in_fp16(left, right), strict=True)
    assert np.isinf(found).any() == (scale > 1)
    assert not caplog.records


def long_sum():
    m = ModelBuilder()
    x = m.MatMul(m.input("x", [2, 4096]), np.full((4096, 4), 0.3, np.float32), name="long")
    return m.build(x), {"x": 1 + normal(2, 4096, scale=0.01)}


def test_a_long_sum_that_only_fp16_accumulation_spoils_is_found_and_fixed():
    model, feeds = long_sum()
    assert report_on(model, feeds, tolerance=0.01).is_sound
    judge = partial(report_on, model, feeds, tolerance=0.01, fp16_sums=True)
    expected = summed_in_fp16(feeds["x"], np.full((4096, 4), 0.3))
    error = relative_error(expected, oracle(model, feeds)[0])
    assert 0.01 < judge().outputs["long:0"].relative == pytest.approx(error, rel=1e-3)
    assert find_fix(judge(), (), judge)[0] == ["long"]


def command(*arguments):
    (app := typer.Typer()).command()(hpaa)
    return CliRunner().invoke(app, [*arguments, "-i", "x.npz"], catch_exceptions=False)


def test_the_command_takes_its_precision_from_the_model_and_says_what_it_compared(quantised):
    quantised(network())
    np.savez("x.npz", **HELD_OUT)
    np.savez("faint.npz", x=SAMPLES["x"] / 4)
    alone = command("int8.onnx")
    assert (alone.exit_code, "give --reference" in alone.stdout) == (0, True)
    whole = json.loads(command("int8.onnx", "--reference", "float.onnx", "--json").stdout)
    assert (whole["precision"], whole["tolerance"], whole["int8_share"]) == ("int8", 0.1, 1)
    assert whole["quantised"] == sum(node["quantised"] for node in whole["nodes"]) > 0
    clipped = command("float.onnx", "--calibration", "faint.npz")
    assert clipped.exit_code == 1
    assert re.search(r'starts at "first" \(Conv\): [\d.]+% of .* are clipped', clipped.stdout)
    assert "and so are their sums" in command("float.onnx", "--accumulate", "fp16").stdout


def test_options_that_do_not_suit_the_model_are_explained(quantised):
    quantised(network())
    np.savez("x.npz", **HELD_OUT)
    onnx.save(long_sum()[0], "other.onnx")
    for arguments, complaint in {
        "float.onnx --precision int8": "needs --calibration",
        "float.onnx --precision fp16 --calibration x.npz": "is for the precision int8",
        "int8.onnx --accumulate fp16": "are exact",
        "int8.onnx --fix f.txt": "quantised already",
        "int8.onnx --calibration x.npz": "quantised already",
        "int8.onnx --reference other.onnx": 'the reference model: it has no output "head:0"',
    }.items():
        with pytest.raises(npu.NpuError, match=complaint):
            command(*arguments.split())
