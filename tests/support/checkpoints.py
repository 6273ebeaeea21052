"""Tiny Hugging Face checkpoints with seeded random weights, made with no torch and no download."""

import json
import os
from contextlib import ExitStack, closing

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from npu.compiler.decoding.step import BLOCK_TOKENS
from npu.compiler.from_checkpoint import compile_checkpoint
from npu.compiler.options import CompileOptions
from npu.hardware.access.holder import held_clusters
from npu.runtime.decoding import Chunk, allocate_cache, run_step
from npu.sources.local.source_file import SourceFile

VOCABULARY, CONTEXT_LENGTH = 320, 256
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Their ids are 0, 1 and 2.
BOS, EOS = 1, 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}

# The merges come from this. Any character outside ASCII stays a token for each of its bytes.
_CORPUS = (
    "Hello there, the user asks and the assistant answers. The system tells a story about "
    "the weather in the north, where the rain and the wind never seem to end. Once upon a time"
)
_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_LENGTH,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_CONFIGS = {
    "llama": {"architectures": ["LlamaForCausalLM"], **_LLAMA},
    "mistral": {"architectures": ["MistralForCausalLM"], **_LLAMA, "sliding_window": 24},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], **_LLAMA},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], **_LLAMA, "head_dim": 32},
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": VOCABULARY,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": CONTEXT_LENGTH,
        "tie_word_embeddings": True,
    },
}


def write_checkpoint(
    folder, architecture="llama", *, dtype="BF16", seed=0, shards=1, edit=None, **settings
):
    """Write a whole model's folder, and return it. `settings` go in its config.json.

    `edit` is given the tensors by name, and returns those to write.
    """
    config = {"model_type": architecture, "bos_token_id": BOS, "eos_token_id": EOS}
    config |= _CONFIGS[architecture] | settings
    shapes = _gpt2_shapes(config) if architecture == "gpt2" else _llama_shapes(config)
    random = np.random.default_rng(seed)
    tensors = {name: _random(random, name, x).astype(DTYPES[dtype]) for name, x in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    _write_tensors(folder, edit(tensors) if edit else tensors, shards)
    _tokeniser().save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": SPECIAL_TOKENS[BOS], "eos_token": SPECIAL_TOKENS[EOS]}
    tokeniser = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    for name, content in {
        "config.json": config,
        "generation_config.json": {"bos_token_id": BOS, "eos_token_id": EOS},
        "tokenizer_config.json": tokeniser | tokens,
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    return folder


def compile_folder(folder, **options):
    """Its step alone, without the tokeniser's files that `open_model` adds."""
    with ExitStack() as stack:
        paths = sorted(folder.glob("*.safetensors"))
        shards = [stack.enter_context(closing(SourceFile(x, x.name))) for x in paths]
        config = (folder / "config.json").read_bytes()
        return compile_checkpoint(config, shards, CompileOptions(**options))


def logits_of(model, decoder, tokens, lengths):
    """The logits after each of a sequence's tokens, which are run in chunks of these lengths."""
    blocks = range(-(-len(tokens) // BLOCK_TOKENS))
    cache = allocate_cache(held_clusters(os.environ)[0], decoder, len(blocks))
    starts = np.cumsum([0, *lengths]).tolist()
    chunks = (Chunk(tokens[x : x + n], x, blocks, n) for x, n in zip(starts, lengths, strict=False))
    return np.concatenate([run_step(model, cache, [each]).copy() for each in chunks])


def split_shard(path):
    """A safetensors file's header, as a dictionary, and its tensors' bytes."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_shard(path, header, data):
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def _random(random, name, shape):
    """Large enough that every tensor, and the order of the tokens, shows in the logits."""
    values = random.standard_normal(shape)
    if len(shape) > 1:
        return values * 1.5 / np.sqrt(min(shape))
    return values * 0.2 + name.endswith("weight")


def _llama_shapes(config):
    width, inner, heads = (
        config[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    size = config.get("head_dim") or width // heads
    kv_width = (config["num_key_value_heads"] or heads) * size
    biased = config.get("attention_bias")
    qkv_biased = biased or config["model_type"] == "qwen2"
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, outputs, inputs, has_bias in (
        ("self_attn.q_proj", heads * size, width, qkv_biased),
        ("self_attn.k_proj", kv_width, width, qkv_biased),
        ("self_attn.v_proj", kv_width, width, qkv_biased),
        ("self_attn.o_proj", width, heads * size, biased),
        ("mlp.gate_proj", inner, width, config.get("mlp_bias")),
        ("mlp.up_proj", inner, width, config.get("mlp_bias")),
        ("mlp.down_proj", width, inner, config.get("mlp_bias")),
    ):
        layer[f"{name}.weight"] = (outputs, inputs)
        layer |= {f"{name}.bias": (outputs,)} if has_bias else {}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{part}_norm.weight": (size,) for part in "qk"}
    shapes = {"model.norm.weight": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes | _embedding_shapes(config, "model.embed_tokens", width)


def _gpt2_shapes(config):
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    layer = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    layer |= {"ln_2": (width,), "mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}
    modules = {f"h.{n}.{name}": x for n in range(config["n_layer"]) for name, x in layer.items()}
    shapes = {"transformer.wpe.weight": (config["n_positions"], width)}
    for name, shape in (modules | {"ln_f": (width,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    return shapes | _embedding_shapes(config, "transformer.wte", width)


def _embedding_shapes(config, table, width):
    names = [table] if config["tie_word_embeddings"] else [table, "lm_head"]
    return {f"{name}.weight": (config["vocab_size"], width) for name in names}


def _write_tensors(folder, tensors, count):
    files = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    files = files if count > 1 else ["model.safetensors"]
    places = {name: files[number % count] for number, name in enumerate(tensors)}
    for file in files:
        own = {name: each for name, each in tensors.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if count > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _tokeniser():
    tokeniser = Tokenizer(models.BPE())
    tokeniser.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokeniser.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokeniser.train_from_iterator([_CORPUS], trainer)
    return tokeniser
