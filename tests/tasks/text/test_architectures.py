"""Real architectures, as torch and ONNX Runtime's tools write them, on packed tokens."""

import numpy as np
import onnx
import pytest

from npu.tasks.text.head import EncoderSettings
from npu.tasks.text.packing import GROUPS
from tests.support.encoders import VOCABULARY, alone, random_texts, text_encoder
from tests.support.exports import exported
from tests.support.quantisers import int8_oracle_session

pytestmark = pytest.mark.model

LENGTHS = (3, 20, 3, 1, 70, 20)
ARCHITECTURES = {
    "bert": {},
    "distilbert": {"hidden_dim": 64},
    "xlm-roberta": {},
    "mpnet": {},
    "convbert": {"embedding_size": 32},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
}


def traced(kind):
    import torch
    import transformers

    from tests.support.torch_models import trace

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **ARCHITECTURES[kind])
    example = torch.ones(2, 5, dtype=torch.int64), {0: "batch", 1: "tokens"}
    inputs = dict.fromkeys(("input_ids", "attention_mask"), example)
    model = transformers.AutoModel.from_config(config)
    return trace(model, lambda m, *x: m(*x)[0], inputs, ["last_hidden_state"], 17)


def mean_encoder(model):
    return text_encoder(model, EncoderSettings("last_hidden_state", ("mean",)))


def check_in_one_run(model, monkeypatch):
    encoder, oracle, texts = mean_encoder(model), int8_oracle_session(model), random_texts(LENGTHS)
    assert encoder.max_groups == GROUPS
    monkeypatch.setattr(encoder.model, "run", lambda *_: pytest.fail("a group ran apart"))
    expected = [alone(oracle, text, "last_hidden_state").mean(0) for text in texts]
    np.testing.assert_allclose(encoder.encode(texts), expected, rtol=1e-5, atol=1e-5)
    return encoder


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_texts_of_different_lengths_share_a_run(kind, monkeypatch):
    encoder = check_in_one_run(onnx.load_from_string(traced(kind)), monkeypatch)
    assert encoder.shares_groups or kind not in ("bert", "distilbert", "mpnet")


def test_a_fused_export_is_packed_too(monkeypatch):
    check_in_one_run(exported("minilm_fused", "tests.support.fused_models"), monkeypatch)


def test_dynamic_quantisation_takes_no_scale_from_another_text():
    encoder = mean_encoder(exported("minilm_fused_int8", "tests.support.fused_models"))
    texts = random_texts(LENGTHS)
    np.testing.assert_array_equal(encoder.encode(texts), [encoder.encode([x])[0] for x in texts])
