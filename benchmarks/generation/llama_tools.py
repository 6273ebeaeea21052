"""Runs in llama.cpp's environment, as `llama_tools.py FUNCTION ARGUMENT...`: see `gguf_files`."""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np


def convert(folder, arrays, target):
    """Write an F32 file, from a checkpoint's folder and its tensors in an .npz file."""
    config = json.loads(Path(folder, "config.json").read_text())
    architecture = config["model_type"]
    writer = gguf.GGUFWriter(target, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    {"llama": _llama, "gpt2": _gpt2}[architecture](writer, config, np.load(arrays))
    _add_tokeniser(writer, Path(folder), config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama(writer, config, tensors):
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    size = config["hidden_size"] // heads
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_pre("smollm")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in tensors.items():
        # llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
        is_rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
        rows = np.arange(len(tensor))
        rows = rows.reshape(-1, 2, size // 2).swapaxes(1, 2).ravel() if is_rotated else rows
        writer.add_tensor(names.get_name(name, (".weight",)), tensor[rows])


def _gpt2(writer, config, tensors):
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_tokenizer_pre("gpt-2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, tensor in tensors.items():
        if not name.endswith(".attn.bias"):
            matrix = np.ascontiguousarray(tensor.T) if ".c_" in name else tensor
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), matrix)


def _add_tokeniser(writer, folder, config):
    tokeniser = json.loads((folder / "tokenizer.json").read_text())
    ids = tokeniser["model"]["vocab"]
    special = {each["content"] for each in tokeniser["added_tokens"] if each["special"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_token_types([kinds[each in special] for each in tokens])
    merges = tokeniser["model"]["merges"]
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template"):
        writer.add_chat_template(template)


def quantise(source, kind, target):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    if llama_cpp.llama_model_quantize(source.encode(), target.encode(), settings):
        raise SystemExit(1)


def score(path, passages_json):
    """Print the mean negative log-likelihood of each passage's tokens, apart from its first."""
    passages = json.loads(passages_json)
    length = max(map(len, passages))
    model = llama_cpp.Llama(path, n_ctx=length, n_batch=length, logits_all=True, verbose=False)
    losses = []
    for tokens in passages:
        model.reset()
        model.eval(tokens)
        logits = model.scores[: len(tokens) - 1]
        logits = logits - logits.max(1, keepdims=True)
        chosen = logits[np.arange(len(logits)), tokens[1:]]
        losses.append(float(np.mean(np.log(np.exp(logits).sum(1)) - chosen)))
    print(json.dumps(losses))


if __name__ == "__main__":
    {each.__name__: each for each in (convert, quantise, score)}[sys.argv[1]](*sys.argv[2:])
