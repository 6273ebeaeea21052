"""SmolLM2 as optimum and onnxruntime-genai export it, as a language model."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from npu.runtime.load import load_model
from npu.runtime.loading.models import open_model
from npu.runtime.programs import cache as program_cache
from tests.support import published
from tests.support.exports import optimum_export
from tests.support.fused_models import SMOLLM, smollm_path
from tests.support.onnx_decoders import logits_in_shared_steps, oracle_logits
from tests.support.onnx_models import TOLERANCE, oracle_session, relative_error
from tests.support.quantisers import INT8_MARGIN

pytestmark = [pytest.mark.model, pytest.mark.large]


def folder_of(export):
    if export == "optimum":
        return optimum_export(SMOLLM, "text-generation-with-past")
    return smollm_path(export).parent


@pytest.fixture(scope="module")
def sequences():
    tokeniser = Tokenizer.from_file(str(folder_of("fp32") / "tokenizer.json"))
    tokens = tokeniser.encode(" ".join(published.SENTENCES * 9)).ids
    return [tokens[start:][:length] for start, length in enumerate((6, 33, 100))]


def ours(export, sequences, monkeypatch):
    model = load_model(compiled := open_model(folder_of(export)), threads=1)
    model.warm()
    monkeypatch.delattr(program_cache, "_looped")  # One program serves all lengths.
    return np.concatenate(logits_in_shared_steps(model, compiled.decoder, sequences, [3, 1, 1]))


def theirs(export, sequences):
    session = oracle_session(folder_of(export) / "model.onnx")
    return np.concatenate([oracle_logits(session, each, head_size=64) for each in sequences])


@pytest.mark.parametrize("export", ["optimum", "fp32"])
def test_a_float_export_gives_onnx_runtimes_logits(export, sequences, monkeypatch):
    logits, expected = ours(export, sequences, monkeypatch), theirs(export, sequences)
    print(f"relative error {relative_error(logits, expected):.1e}")
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE["fp32"] * abs(expected).max())


def test_the_int4_export_is_as_near_to_fp32_as_in_onnx_runtime(sequences, monkeypatch):
    exact = theirs("fp32", sequences)
    found = ours("int4", sequences, monkeypatch), theirs("int4", sequences)
    own, peer = (relative_error(each, exact) for each in found)
    print(f"relative error {own:.4f}, and ONNX Runtime {peer:.4f}")
    assert own <= INT8_MARGIN * peer
