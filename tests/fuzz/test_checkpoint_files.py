"""Spoils a checkpoint's config.json and safetensors header. Those that compile are lowered."""

import json
import random
import shutil

from hypothesis import strategies as st

from npu.errors import ModelError
from npu.hardware.spec import STCP920
from tests.support.checkpoints import compile_folder, split_shard, write_checkpoint, write_shard
from tests.support.mutations import places_in

_SHORT = {"factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"beta_fast": 8, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "truncate": True}
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4}
_ORIGINALS = {
    "llama": {"rope_theta": 1e4, "rope_scaling": {"type": "llama3", **_SHORT, **_LLAMA3}},
    "mistral": {"layer_types": ["sliding_attention", "full_attention"], "hidden_act": "silu"},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **_SHORT, **_YARN}},
    "gpt2": {"n_inner": 32, "layer_norm_epsilon": 1e-5, "auto_map": {}},
}
_NUMBERS = [0, 1, -1, 2, 3, 512, 1 << 18, 1 << 24, 1 << 56, 1 << 64, 10**400]
_NUMBERS += [1e-320, 1e-6, 1.0000001, 1e6, 1e15, 1e308, float("inf"), float("nan")]
_OTHERS = [None, True, False, "", "F32", "yarn", "gpt2", "\x1b[2J", "\ud800", [], [[]], {}]
_OTHERS += [{"\ud800": 1}, {"\x1b[2J": 1}, ["\ud800"] * 2]


def _spoiled(document, rng):
    places = list(places_in(document))
    for holder, key in rng.sample(places, rng.choice([1, 1, 2, 3])):
        holder[key] = rng.choice(_NUMBERS if rng.random() < 0.6 else _OTHERS)
    if rng.random() < 0.2:
        del document[rng.choice(list(document))]
    data = bytearray(json.dumps(document).encode())
    if rng.random() < 0.15:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return data


def spoil_and_compile(originals, folder, rng):
    shutil.copytree(rng.choice(originals), folder, dirs_exist_ok=True)
    config, shard = folder / "config.json", folder / "model.safetensors"
    if rng.random() < 0.75:
        config.write_bytes(_spoiled(json.loads(config.read_text()), rng))
    else:
        header, data = split_shard(shard)
        write_shard(shard, _spoiled(header, rng), data)
    try:
        compiled = compile_folder(folder, weights=rng.choice([None, "int8", "int4"]))
    except ModelError as error:
        message = str(error)
    else:
        compiled.lower_looped(None, STCP920)
        return "compiled"
    assert message.isprintable()
    return "bad header" if "safetensors" in message else "bad setting"


def test_a_spoiled_checkpoint_compiles_or_is_refused(fuzz, tmp_path):
    originals = [write_checkpoint(tmp_path / x, x, **given) for x, given in _ORIGINALS.items()]
    reached = fuzz(
        lambda seed: spoil_and_compile(originals, tmp_path / "spoiled", random.Random(seed)),
        st.binary(min_size=8, max_size=8),
        quick=120,
    )
    assert reached.keys() == {"compiled", "bad header", "bad setting"}
