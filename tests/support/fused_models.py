"""Models as ONNX Runtime's tools write them, made on first use and cached outside the repo."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

from tests.support import published
from tests.support.exports import cache_folder, exported

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENAI_PYTHON = Path(f"{sys.prefix}-genai/bin/python")


def _optimised(level, fuses=True, half=False, **settings):
    """MiniLM through the optimiser that optimum calls. `settings` are its `FusionOptions`."""
    from onnxruntime.transformers import optimizer

    options = optimizer.FusionOptions("bert")
    vars(options).update(settings)
    model = optimizer.optimize_model(
        str(published.minilm_path()), "bert", 12, 384, options, level, only_onnxruntime=not fuses
    )
    if half:
        model.convert_float_to_float16(keep_io_types=True)
    with tempfile.TemporaryDirectory() as folder:
        model.save_model_to_file(str(path := Path(folder, "model.onnx")))
        return path.read_bytes()


def minilm_o1():
    return _optimised(1, fuses=False)


def minilm_o2():
    return _optimised(2, enable_embed_layer_norm=False)


def minilm_o3():
    return _optimised(2, enable_embed_layer_norm=False, enable_gelu_approximation=True)


def minilm_o4():
    return _optimised(2, half=True, enable_embed_layer_norm=False, enable_gelu_approximation=True)


def minilm_fused():
    """With EmbedLayerNormalization, and lengths in place of a mask."""
    return _optimised(0, attention_mask_format=0)


def minilm_multi_head():
    return _optimised(0, use_multi_head_attention=True)


def minilm_fused_int8():
    """The dynamic quantiser makes QAttention of Attention."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(path_of("minilm_fused"), path := Path(folder, "q"), extra_options=options)
        return path.read_bytes()


def path_of(name):
    return exported(name, __name__)


def smollm_path(precision):
    """SmolLM2 from onnxruntime-genai's model builder, in `fp32` or `int4`."""
    folder = cache_folder() / f"genai-smollm2-{precision}"
    if not folder.exists():
        if not GENAI_PYTHON.exists():
            raise FileNotFoundError("to build SmolLM2, first run `make .venv-genai/.installed`")
        source = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            builder = [GENAI_PYTHON, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            arguments = ["-i", source, "-o", "built", "-c", "cache", "-p", precision]
            subprocess.run([*builder, *arguments], cwd=staging, check=True, capture_output=True)
            Path(staging, "built").rename(folder)
    return folder / "model.onnx"


def smollm_prompt(sentences, room=0):
    """A batch that is padded on the right. Its cache is empty, or a buffer with this `room`."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(sentences))
    cache = np.zeros((len(rows), 3, room, 64), np.float32)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        **{f"past_key_values.{n}.{kind}": cache for kind in ("key", "value") for n in range(30)},
    }


def smollm_step(session, feeds, tokens=None):
    """The logits of each row's last token, and the feeds for `tokens` or else the likeliest."""
    names = [each.name for each in session.get_outputs()]
    logits, *presents = session.run(names, feeds)
    mask = feeds["attention_mask"]
    last = logits[np.arange(len(mask)), np.minimum(mask.sum(1), logits.shape[1]) - 1]
    pasts = (name.replace("present", "past_key_values") for name in names[1:])
    return last, {
        "input_ids": (last.argmax(-1) if tokens is None else tokens).reshape(-1, 1),
        "attention_mask": np.pad(mask, [(0, 0), (0, 1)], constant_values=1),
        **dict(zip(pasts, presents, strict=True)),
    }
