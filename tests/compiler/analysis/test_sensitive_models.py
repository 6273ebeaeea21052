"""Kinds of model that careless rounding breaks, compared with ONNX Runtime element by element.

Where it can, a model has its sensitive tensor between matrix products, where FP16 would take it.
"""

import numpy as np
import pytest

import npu
from npu.compiler.frontend.tensors import OnnxModel
from npu.tools.hpaa.analysis import analyse
from tests.support.onnx_models import ModelBuilder, normal, oracle

SOUND_IN_FP16, LOST_IN_FP16 = [], []


def model(kind, atol):
    """`write(builder, feed)` gives the outputs. `feed(array)` adds an input with that value."""

    def register(write):
        m, feeds = ModelBuilder(), {}

        def feed(value):
            value = value.astype(np.float32) if value.dtype == np.float64 else value
            feeds[name := f"x{len(feeds)}"] = value
            return m.input(name, value.shape, value.dtype)

        outputs = write(m, feed)
        kind.append(pytest.param(m.build(*outputs), feeds, atol, id=write.__name__))

    return register


def floats(value):
    return np.asarray(value, np.float32)


def averaged(m, x, width):
    """A product that reads `x`, and so would like it in FP16."""
    return m.MatMul(x, np.full((width, 2), 1 / width, np.float32))


@model(SOUND_IN_FP16, atol=1e-2)
def local_maxima_of_a_saturated_map(m, feed):
    heat = m.Sigmoid(m.Conv(feed(normal(1, 2, 12, 12)), normal(1, 2, 1, 1), floats([9])))
    peaks = m.Equal(heat, m.MaxPool(heat, kernel_shape=[5, 5], pads=[2] * 4))
    return peaks, averaged(m, heat, 12)


@model(SOUND_IN_FP16, atol=1e-2)
def routing_to_the_two_best_experts(m, feed):
    gates = m.Softmax(m.MatMul(feed(normal(40, 8)), normal(8, 6, seed=1)))
    second = m.Slice(m.TopK(gates, [2], outputs=2)[0], [1], [2], [1])
    chosen = m.GreaterOrEqual(gates, second)
    return chosen, m.MatMul(m.Where(chosen, gates, 0.0), normal(6, 3))


@model(SOUND_IN_FP16, atol=0.01)
def suppression_of_boxes_that_a_matrix_converts(m, feed):
    centres = np.repeat(np.arange(10) * 700.0 + 3e4, 3)[:, None] + normal(30, 2)
    boxes = m.Mul(feed(np.c_[centres, np.full((30, 2), 20.0)][None] / 8), 8.0)
    to_corners = floats([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    corners = m.MatMul(boxes, to_corners)
    return m.NonMaxSuppression(corners, feed(normal(1, 1, 30)), [30], [0.5]), corners


@model(SOUND_IN_FP16, atol=5e-3)
def angles_after_two_products(m, feed):
    points = m.MatMul(m.Tanh(feed(normal(20, 3))), normal(3, 3, seed=1))
    return [averaged(m, m.Cos(m.MatMul(points, normal(3, 4, seed=2, scale=300))), 4)]


@model(SOUND_IN_FP16, atol=2e-2)
def raw_columns_that_are_imputed_joined_and_then_centred(m, feed):
    means = floats([[101325, 59.33], [101300, 59.34]])
    columns = [feed(means[:, [n]] + normal(8, 2, 1, seed=n) * 0.05) for n in range(2)]
    joined = m.Concat(*(m.Where(m.IsNaN(x), 0.0, x) for x in columns), axis=2)
    centred = m.Sub(joined, m.Gather(means, feed(np.tile([0, 1], (8, 1)))))
    return [m.MatMul(m.Mul(centred, 20.0), normal(2, 3))]


@model(SOUND_IN_FP16, atol=1e-4)
def differences_of_a_padded_input(m, feed):
    series = feed(5000 + normal(1, 1, 40))
    return [m.Conv(series, floats([[[1, -1]]]), pads=[1, 0])]


@model(SOUND_IN_FP16, atol=2e-2)
def logarithm_of_faint_bands(m, feed):
    spectrum = m.MatMul(feed(normal(6, 16, scale=1e-5)), normal(16, 16))
    bands = m.MatMul(m.Mul(spectrum, spectrum), np.abs(normal(16, 4)))
    return [averaged(m, m.Log(bands), 4)]


@model(SOUND_IN_FP16, atol=5e-2)
def logarithm_of_probabilities_that_a_product_reads_too(m, feed):
    probabilities = m.Softmax(m.MatMul(feed(normal(10, 8)), normal(8, 30, scale=3)))
    return m.Log(m.Transpose(probabilities)), averaged(m, probabilities, 30)


@model(SOUND_IN_FP16, atol=0)
def ids_that_a_product_looks_up(m, feed):
    chosen = m.Relu(feed(np.eye(8)[[1, 6, 3]]))
    ids = m.Cast(feed(np.arange(9001, 9009)[:, None]), to=1)
    return m.MatMul(chosen, floats(np.arange(30001, 30017).reshape(8, 2))), m.MatMul(chosen, ids)


@model(SOUND_IN_FP16, atol=1e-2)
def attention_with_a_large_bias_that_is_stored(m, feed):
    x = m.Tanh(feed(normal(2, 16, 4)))
    bias = m.Mul(m.Cast(feed(np.arange(6000, 6016)), to=1), 0.7)
    scores = m.Add(m.MatMul(x, m.Transpose(x, perm=[0, 2, 1])), bias)
    return [m.MatMul(m.Softmax(m.Concat(scores, scores, axis=1)), x)]


@model(SOUND_IN_FP16, atol=1e-6)
def scores_that_are_returned_and_read(m, feed):
    scores = m.Sigmoid(feed(np.linspace(7, 11, 12).reshape(6, 2)))
    return m.Transpose(m.Concat(scores, scores, axis=0)), m.Mul(averaged(m, scores, 2), 1e-4)


def mask_sums(m, feed):
    mask = np.zeros((1, 32, 24, 32))
    mask[..., 5:14, 6:17] = 1
    return m.Conv(m.Abs(feed(mask)), np.ones((32, 32, 3, 3), np.float32), pads=[1] * 4)


@model(SOUND_IN_FP16, atol=0)
def a_mask_that_is_dilated_three_times(m, feed):
    sums, weights = mask_sums(m, feed), np.full((32, 32, 3, 3), 2**-8, np.float32)
    for _ in range(2):
        sums = m.Conv(sums, weights, pads=[1] * 4)
    return [m.Equal(sums, 0.0)]


@model(SOUND_IN_FP16, atol=1e-2)
def roots_of_sums_that_are_zero(m, feed):
    return [averaged(m, m.Sqrt(mask_sums(m, feed)), 32)]


@model(SOUND_IN_FP16, atol=0)
def sums_that_are_returned(m, feed):
    return [mask_sums(m, feed)]


@model(LOST_IN_FP16, atol=2e-2)
def a_product_of_which_most_is_subtracted(m, feed):
    weights = normal(4, 4)
    y = m.MatMul(feed(900 + normal(16, 4)), weights, name="culprit")
    return [m.Sub(y, 900 * weights.sum(0), name="difference")]


@model(LOST_IN_FP16, atol=1e-3)
def activations_below_the_range_of_fp16(m, feed):
    faint = m.MatMul(feed(normal(8, 16, scale=1e-5)), normal(16, 16, scale=1e-3), name="culprit")
    return [m.Mul(m.MatMul(faint, normal(16, 4)), 1e7)]


def check(session, model, feeds, atol):
    for found, expected in zip(session.run(None, feeds), oracle(model, feeds), strict=True):
        if expected.dtype.kind == "f":
            assert np.isfinite(expected).all()
            np.testing.assert_allclose(found, expected, rtol=0, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("model", "feeds", "atol"), SOUND_IN_FP16 + LOST_IN_FP16)
def test_it_is_right_by_default(model, feeds, atol):
    check(npu.InferenceSession(model), model, feeds, atol)


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize(("model", "feeds", "atol"), SOUND_IN_FP16)
def test_it_is_right_in_fp16(model, feeds, atol, level):
    check(npu.InferenceSession(model, "fp16", strict_fp16=True, level=level), model, feeds, atol)


@pytest.mark.parametrize(("model", "feeds", "atol"), LOST_IN_FP16)
def test_what_fp16_cannot_do_fails_the_analysis_which_names_the_node(model, feeds, atol):
    with pytest.raises(AssertionError):
        check(npu.InferenceSession(model, "fp16"), model, feeds, atol)
    report = analyse(OnnxModel(model), feeds, (), 0.01)
    assert not report.is_sound
    assert "culprit" in report.starts[0].culprits
