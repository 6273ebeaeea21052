"""Checkpoints as llama.cpp's GGUF files, made on first use and cached outside the repository."""

import subprocess
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401  With it, safetensors reads BF16.
import numpy as np
import safetensors.numpy
from huggingface_hub import snapshot_download

from tests.support.exports import cache_folder
from tests.support.paths import REPOSITORY

LLAMA_PYTHON = REPOSITORY / ".venv-llama" / "bin" / "python"


def checkpoint_folder(repository):
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=files))


def gguf_file(repository, kind):
    """A Llama or GPT-2 in F32, or as llama.cpp's quantiser gives it: F16, BF16, Q8_0 or Q4_0."""
    path = cache_folder() / f"{repository.rpartition('/')[2].lower()}-{kind}.gguf"
    if path.exists():
        return path
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        made, arrays = Path(staging, "model.gguf"), Path(staging, "tensors.npz")
        if kind == "F32":
            folder = checkpoint_folder(repository)
            tensors = safetensors.numpy.load_file(folder / "model.safetensors")
            np.savez(arrays, **{name: each.astype(np.float32) for name, each in tensors.items()})
            run_llama_tool("convert", folder, arrays, made)
        else:
            run_llama_tool("quantise", gguf_file(repository, "F32"), kind, made)
        made.rename(path)
    return path


def run_llama_tool(*arguments):
    """The output of a function of `llama_tools.py`, which runs in llama.cpp's environment."""
    if not LLAMA_PYTHON.exists():
        raise SystemExit("first run `make .venv-llama/.installed`")
    command = [LLAMA_PYTHON, Path(__file__).with_name("llama_tools.py"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise SystemExit(f"llama.cpp could not {arguments[0]}:\n{done.stderr[-2000:]}")
    return done.stdout
