"""What the daemon's accuracy tests cannot see: the share of FP16, and the reference interpreter."""

import numpy as np
import pytest

import npu
from tests.support import published
from tests.support.onnx_models import assert_close, oracle

pytestmark = pytest.mark.model


@pytest.fixture(scope="module", params=["minilm", "resnet50"])
def case(request):
    if request.param == "minilm":
        path, feeds = published.minilm_path(), published.minilm_inputs(published.SENTENCES[:2])
    else:
        path, feeds = published.resnet50_path(), {"pixel_values": published.photographs()[:1]}
    compiled = npu.compile(path, "fp16", shapes={name: x.shape for name, x in feeds.items()})
    return compiled, feeds, oracle(path, feeds)


def test_multiply_adds_are_in_fp16_with_no_overflow(case, caplog):
    compiled, feeds, expected = case
    totals = compiled.programs[0].totals
    assert totals.fp16_macs >= 0.95 * totals.macs > 0
    assert_close(npu.InferenceSession(compiled).run(None, feeds), expected, "fp16")
    assert not caplog.records


def test_the_reference_interpreter_agrees(case):
    compiled, feeds, expected = case
    outputs = npu.InferenceSession(compiled, executor="reference").run(None, feeds)
    assert_close(outputs, expected, "fp16")


def test_a_saved_file_gives_the_same_bits_on_another_number_of_threads(case, tmp_path):
    compiled, feeds, _ = case
    compiled.save(tmp_path / "model.stcm")
    np.testing.assert_array_equal(
        npu.InferenceSession(tmp_path / "model.stcm", threads=2).run(None, feeds),
        npu.InferenceSession(compiled, threads=1).run(None, feeds),
    )
