"""torch's export of atan2 is 0 at the origin, as atan2 is. All else is as in ONNX Runtime."""

import numpy as np
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, oracle

VALUES = np.float32([0, -0.0, 1, -2, 1e-30, np.inf, np.nan])
FEEDS = {"y": VALUES[:, None], "x": VALUES}
AT_ORIGIN = (VALUES[:, None] == 0) & (VALUES == 0)


def atan2(m, y, x, turn=np.pi):
    angle = m.Atan(m.Div(y, x))
    turned = m.Where(m.Greater(y, 0.0), m.Add(angle, turn), m.Sub(angle, turn))
    return m.Where(m.Less(x, 0.0), turned, angle)


def ours_and_onnx_runtimes(write):
    m = ModelBuilder()
    model = m.build(write(m, m.input("y", ["n", 1]), m.input("x", ["n"])))
    (ours,) = npu.InferenceSession(model, precision="fp32").run(None, FEEDS)
    return ours, oracle(model, FEEDS)[0]


def test_atan2_differs_from_onnx_runtime_only_at_the_origin():
    ours, theirs = ours_and_onnx_runtimes(atan2)
    np.testing.assert_allclose(ours, np.where(AT_ORIGIN, 0, theirs), rtol=1e-6)


@pytest.mark.parametrize(
    "write", [lambda m, y, x: m.Atan(m.Div(y, x)), lambda m, y, x: atan2(m, y, x, turn=1.0)]
)
def test_another_use_of_zero_over_zero_stays_nan(write):
    ours, theirs = ours_and_onnx_runtimes(write)
    assert np.isnan(ours[AT_ORIGIN]).all()
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_the_phase_of_silence_is_zero():
    m = ModelBuilder()
    spectrum = m.STFT(m.input("x", [1, 40, 1]), 5, np.hanning(20).astype(np.float32))
    model = m.build(atan2(m, m.Gather(spectrum, 1, axis=3), m.Gather(spectrum, 0, axis=3)))
    session = npu.InferenceSession(model, precision="fp32")
    (phase,) = session.run(None, {"x": np.zeros((1, 40, 1), np.float32)})
    np.testing.assert_array_equal(phase, np.zeros((1, 5, 11), np.float32), strict=True)
