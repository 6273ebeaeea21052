"""Small random checkpoints of each architecture and variant give the logits of transformers."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from npu.runtime.load import load_model
from tests.support.checkpoints import VOCABULARY, compile_folder, logits_of, write_checkpoint

pytestmark = pytest.mark.model

# Two chunks of a prompt and then single tokens, past every window and into a third block.
LENGTHS = [37, 25, 1, 1, 1, 1]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64}
FULL, SLIDING = "full_attention", "sliding_attention"


def old_gpt2(tensors):
    """As the published file has them: with no prefix, and with the causal masks."""
    masks = {f"h.{n}.attn.bias": np.tri(256, dtype=bool)[None, None] for n in range(2)}
    masks |= {f"h.{n}.attn.masked_bias": np.array(-1e4, np.float32) for n in range(2)}
    return {name.removeprefix("transformer."): each for name, each in tensors.items()} | masks


def old_llama(tensors):
    names = (f"model.layers.{n}.self_attn.rotary_emb.inv_freq" for n in range(2))
    return tensors | dict.fromkeys(names, np.ones(8, np.float32))


def with_mixed_types(tensors):
    kinds = {name: np.float16 if "k_proj" in name else x.dtype for name, x in tensors.items()}
    return {name: each.astype(kinds[name]) for name, each in tensors.items()}


def with_another_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"][::-1].copy()}


VARIANTS = {
    "llama": {},
    "llama, tied, in shards": {"tie_word_embeddings": True, "shards": 3, "rope_theta": 100000},
    "llama, F16, biases, one key head, head_dim": {
        "dtype": "F16",
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 1,
        "head_dim": 24,
        "tie_word_embeddings": True,
    },
    "llama, F32, old, no groups, odd sizes, GELU": {
        "dtype": "F32",
        "edit": old_llama,
        "num_key_value_heads": None,
        "hidden_size": 40,
        "intermediate_size": 51,
        "vocab_size": 333,
        "hidden_act": "gelu",
    },
    "llama, mixed types, linear": {
        "edit": with_mixed_types,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "llama, said to be tied, llama3": {
        "tie_word_embeddings": True,
        "edit": with_another_head,
        "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "llama3", **LLAMA3, **SHORT},
    },
    "llama, new llama3": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 900.0, **LLAMA3, **SHORT}
    },
    "llama, yarn with every setting": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, **SHORT}
        | {"beta_fast": 6, "beta_slow": 2, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}
    },
    "mistral": {},
    "mistral, no window, new RoPE": {
        "sliding_window": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "mistral, layer types": {"layer_types": [SLIDING, FULL], "head_dim": 16},
    "qwen2, unused window, yarn": {
        "sliding_window": 8,
        "max_window_layers": 0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, **SHORT},
    },
    "qwen2, later windows": {
        "use_sliding_window": True,
        "sliding_window": 33,
        "max_window_layers": 1,
    },
    "qwen3": {"tie_word_embeddings": True},
    "qwen3, biases, layer types, yarn": {
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "layer_types": [SLIDING, FULL],
        "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 0.8},
    },
    "gpt2": {},
    "gpt2, old": {"dtype": "F32", "edit": old_gpt2},
    "gpt2, untied, other scales, ReLU": {
        "tie_word_embeddings": False,
        "n_inner": 80,
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "activation_function": "relu",
        "layer_norm_epsilon": 0.01,
    },
}


def our_logits(folder, tokens):
    compiled = compile_folder(folder)
    return logits_of(load_model(compiled, threads=1), compiled.decoder, tokens, LENGTHS)


def their_logits(folder, tokens, dtype="float32"):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        return oracle(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_logits_are_those_of_transformers(variant, tmp_path):
    folder = write_checkpoint(tmp_path, variant.partition(",")[0], **VARIANTS[variant])
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=sum(LENGTHS)).tolist()
    expected = their_logits(folder, tokens)
    np.testing.assert_allclose(our_logits(folder, tokens), expected, rtol=0, atol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_published_model_gives_the_logits_of_transformers(name):
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download(name, allow_patterns=files))
    text = "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years. " * 5
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[: sum(LENGTHS)]
    # In FP32, transformers' own logits for GPT-2 are 2e-3 from exact. Ours may be of that order.
    exact = their_logits(folder, tokens, "float64")
    rounding = np.abs(their_logits(folder, tokens) - exact).max()
    np.testing.assert_allclose(our_logits(folder, tokens), exact, rtol=0, atol=10 * rounding)
