"""Writes the language models of the current format: `python -m tests.formats.write_decoders`.

Run it only while that format is unreleased. The answers are those of transformers, in FP32.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tokenizers import Tokenizer

import npu
from npu.isa.storage import stcm
from tests.support.audio import write_whisper
from tests.support.checkpoints import write_checkpoint

TEXT = "Über den Wolken: 雲の上では, the wind never seems to end."


def write(output, staging):
    import torch
    from transformers import AutoModelForCausalLM

    folder = write_checkpoint(staging, "mistral", num_hidden_layers=1, tie_word_embeddings=True)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = oracle(torch.tensor([tokens])).logits[0, -4:].detach().numpy()
    output.mkdir(exist_ok=True)
    np.savez(output / "answers.npz", tokens=tokens, logits=logits)
    for weights in (None, "int8"):
        npu.compile(folder, weights=weights).save(output / f"{weights or 'bf16'}.stcm")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        write(Path(__file__).with_name(f"decoders-{stcm.FORMAT_VERSION}"), Path(temporary))
        whisper = npu.compile(write_whisper(Path(temporary, "whisper")))
        whisper.save(Path(__file__).with_name(f"whisper-{stcm.FORMAT_VERSION}.stcm"))
