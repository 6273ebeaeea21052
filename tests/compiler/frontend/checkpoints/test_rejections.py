"""What a checkpoint may not have is rejected by name, before any weight is read."""

import json
import re
import tracemalloc

import numpy as np
import pytest

from npu.compiler.frontend.checkpoints import config as limits
from npu.compiler.frontend.checkpoints.safetensors import MAX_HEADER_BYTES
from npu.errors import InputError, ModelError
from tests.support.checkpoints import compile_folder, split_shard, write_checkpoint, write_shard

NORM, QUERY = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"


def rejects(folder, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        compile_folder(folder)


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("llama", {"model_type": "gemma"}, 'model_type "gemma" is not supported; it may be gpt2, '),
        ("llama", {"model_type": ["\x1b[2J"]}, r'model_type ["\u001b[2J"] is not supported'),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClass"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config is not supported; "),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map is not"),
        ("llama", {"hidden_act": "xielu"}, 'hidden_act "xielu" is not supported'),
        ("llama", {"transformers_weights": "own.safetensors"}, 'weights "own.safetensors" is not'),
        ("llama", {"is_causal": False}, "is_causal false is not"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved true is not"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type "dynamic" is'),
        ("llama", {"rope_parameters": {"mrope_section": [2, 3]}}, '"mrope_section" is not'),
        ("llama", {"rope_parameters": {"factor": 2}}, 'rope_parameters: "factor" is not'),
        ("llama", {"rope_scaling": {"type": "linear"}}, "missing required field `factor`"),
        ("llama", {"rope_theta": float("nan")}, "at `rope_theta`"),
        ("llama", {"sliding_window": 16}, "sliding_window 16 is not"),
        ("llama", {"num_hidden_layers": 10**9}, "<= 512 - at `num_hidden_layers`"),
        ("llama", {"num_key_value_heads": 1 << 18}, "<= 512 - at `num_key_value_heads`"),
        ("llama", {"hidden_size": "64"}, "got `str` - at `hidden_size`"),
        ("llama", {"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        ("llama", {"head_dim": 15}, "head_dim 15 is not"),
        ("llama", {"num_hidden_layers": 3}, 'no tensor "model.layers.2.input_layernorm.weight"'),
        ("llama", {"num_hidden_layers": 1}, '"model.layers.1.input_layernorm.weight" and 8 more'),
        ("llama", {"mlp_bias": True}, 'no tensor "model.layers.0.mlp.gate_proj.bias"'),
        ("llama", {"vocab_size": 300}, "is [320, 64], but config.json calls for [300, 64]"),
        ("mistral", {"layer_types": ["full_attention"]}, "it needs one for each layer"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, '"sliding_attention" is not'),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, '"linear_attention" is not'),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention true is not"),
        ("gpt2", {"n_head": 5}, "n_embd must be a multiple of n_head"),
        ("gpt2", {"num_hidden_layers": 3}, 'no tensor "transformer.h.2.ln_1.weight"'),
        ("gpt2", {"tie_word_embeddings": False}, 'no tensor "lm_head.weight"'),
    ],
)
def test_a_setting_is_rejected_by_name(architecture, settings, message, tmp_path):
    path = write_checkpoint(tmp_path, architecture) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    rejects(tmp_path, message)


def test_the_largest_sizes_cost_little_memory_without_their_tensors(tmp_path):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], limits.MAX_WIDTH)
    sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads"], limits.MAX_HEADS)
    sizes |= {"num_hidden_layers": limits.MAX_LAYERS, "vocab_size": limits.MAX_VOCABULARY}
    sizes |= {"max_position_embeddings": limits.MAX_CONTEXT_LENGTH, "model_type": "llama"}
    (write_checkpoint(tmp_path) / "config.json").write_text(json.dumps(sizes))
    tracemalloc.start()
    try:
        rejects(tmp_path, "but config.json calls for")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b"{}", "has no model_type"),
        (b"{}" + b" " * limits.MAX_CONFIG_BYTES, "is over 1"),
    ],
    ids=["cut", "deep", "list", "empty", "large"],
)
def test_a_malformed_config_is_rejected(content, message, tmp_path):
    (write_checkpoint(tmp_path) / "config.json").write_bytes(content)
    rejects(tmp_path, message)


def test_a_byte_order_mark_and_settings_that_change_nothing_give_the_same_model(tmp_path):
    plain = compile_folder(write_checkpoint(tmp_path))
    idle = {"quantization_config": None, "rope_interleaved": False, "trained_by": "someone"}
    path = write_checkpoint(tmp_path, **idle) / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    other = compile_folder(tmp_path)
    assert str(other.graph) == str(plain.graph)
    np.testing.assert_array_equal(other.weights, plain.weights)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"score.weight": np.ones(4, np.float32)}, 'has the tensor "score.weight", which'),
        ({"norm.weight": np.ones(64, np.float32)}, "the checkpoint has both"),
        ({QUERY: np.ones((64, 64), np.int8)}, f'"{QUERY}" is "I8"; use a checkpoint in F32'),
    ],
)
def test_a_tensor_is_rejected_by_name(added, message, tmp_path):
    rejects(write_checkpoint(tmp_path, edit=lambda tensors: tensors | added), message)


def test_a_tensor_may_be_in_only_one_shard(tmp_path):
    shard = write_checkpoint(tmp_path) / "model.safetensors"
    shard.with_stem("other").write_bytes(shard.read_bytes())
    rejects(tmp_path, '"lm_head.weight" is in two safetensors files')


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_offsets": [2, 130]}, f'"{NORM}" overlaps another'),
        ({"data_offsets": [1 << 50, (1 << 50) + 128]}, "leave a gap"),
        ({"data_offsets": [-128, 0]}, f'the header of "{NORM}" is malformed'),
        ({"shape": [1 << 40, 1 << 40]}, f'the 128 bytes of "{NORM}" are no BF16'),
        ({"shape": [1] * 1000}, "is malformed"),
        ({"padding": " " * MAX_HEADER_BYTES}, "headers are over 8"),
    ],
    ids=["overlap", "far", "negative", "vast", "rank", "large"],
)
def test_a_false_header_is_rejected(changes, message, tmp_path):
    shard = write_checkpoint(tmp_path) / "model.safetensors"
    header, data = split_shard(shard)
    write_shard(shard, json.dumps(header | {NORM: header[NORM] | changes}).encode(), data)
    rejects(tmp_path, message)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_shard_is_rejected(kept_bytes, tmp_path):
    shard = write_checkpoint(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    rejects(tmp_path, f"cannot read {shard.name}: it is truncated")


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16"},
        {"precision": "int8"},
        {"keep_fp32": ("norm",)},
        {"level": 0},
        {"watch": ("norm",)},
        {"shapes": {"tokens": (1, 4)}},
        {"lengths": {"tokens": 4}},
    ],
    ids=str,
)
def test_an_option_for_onnx_models_is_refused(options, tmp_path):
    with pytest.raises(InputError, match="language model"):
        compile_folder(write_checkpoint(tmp_path), **options)
