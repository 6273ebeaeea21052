"""MiniLM with weights of 4 and 16 bits, against ONNX Runtime on the same files."""

import numpy as np
import pytest

import npu
from tests.support import narrow_minilm, published
from tests.support.onnx_models import TOLERANCE, assert_close, oracle, relative_error

pytestmark = [pytest.mark.model, pytest.mark.large]


def outputs_of(form, feeds):
    """Ours and ONNX Runtime's. The weights must take no more room than the file."""
    path = narrow_minilm.path_of(form)
    compiled = npu.compile(path)
    assert compiled.weights.nbytes <= path.stat().st_size
    return npu.InferenceSession(compiled).run(None, feeds), oracle(path, feeds)


@pytest.mark.parametrize("sentences", [published.SENTENCES, ["Hi"]], ids=["many rows", "few"])
@pytest.mark.parametrize("form", ["fp16", "q4", "q4f16", "bnb4", "int4_qdq"])
def test_it_gives_onnx_runtimes_results(form, sentences):
    ours, theirs = outputs_of(form, published.minilm_inputs(sentences))
    print(f"{form}: {relative_error(*ours, *theirs):.1e}")
    precision = "fp16" if "16" in form else "fp32"
    assert_close(ours, theirs, precision)
    np.testing.assert_allclose(*ours, *theirs, atol=TOLERANCE[precision] * abs(theirs[0]).max())


def test_with_int8_activations_it_is_as_near_to_fp32_as_in_onnx_runtime():
    feeds = published.minilm_inputs()
    (exact,) = oracle(published.minilm_path(), feeds)
    ours, theirs = (relative_error(*each, exact) for each in outputs_of("q4_int8_rows", feeds))
    assert ours <= 1.001 * theirs  # An activation that rounds the other way moves all that follow.
