"""Requests of natural, varied shapes. Each function gives the same ones every time."""

import json
import re
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from tests.support import published
from tests.support.onnx_models import normal

SIZES = 20
SAMPLES_PER_S = 16_000
MINILM_TOKENS = 512
_LEAST_WORDS = 20


def shuffled(items):
    return [items[n] for n in np.random.default_rng(0).permutation(len(items))]


def paragraphs():
    """The prose of Python's language reference, which comes with Python."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    # Indented blocks are code, grammar or lists, and rules belong to headings and tables.
    prose = (x for x in blocks if re.fullmatch(r"(?s)[A-Z].*\.", x))
    words = (x.split() for x in prose if not re.search(r"\n\s|[=*]{3}", x))
    return shuffled(list(dict.fromkeys(" ".join(x) for x in words if len(x) >= _LEAST_WORDS)))


def minilm_paragraphs(count):
    """One a request, with no padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(published.MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MINILM_TOKENS)
    return [
        {
            "input_ids": np.int64([row.ids]),
            "attention_mask": np.int64([row.attention_mask]),
            "token_type_ids": np.int64([row.type_ids]),
        }
        for row in map(tokenizer.encode, paragraphs()[:count])
    ]


def minilm_batch(rows):
    """One request, whose rows are all full."""
    texts = paragraphs()
    documents = [" ".join((texts * 2)[row : row + 30]) for row in range(rows)]
    return [published.minilm_inputs(documents, MINILM_TOKENS)]


def images(least_side, most_side, count):
    """Photographs, no two of which have the same height or width."""
    motorcycle, _, _ = skimage.data.stereo_motorcycle()
    pictures = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket(), motorcycle]
    sides = np.random.default_rng(0).permutation(np.arange(least_side, most_side + 1))
    requests = []
    for n, size in enumerate(sides[: 2 * count].reshape(-1, 2).tolist()):
        pixels = np.asarray(Image.fromarray(pictures[n % len(pictures)]).resize(size))
        requests.append({"pixel_values": published.normalized(pixels[None])})
    return requests


def clips(count):
    """Speech of 1 to 15 s, with the zero mean and unit variance that wav2vec2 expects."""
    speech = published.spoken(" ".join(paragraphs()[:SIZES]))
    lengths = shuffled(np.linspace(SAMPLES_PER_S, 15 * SAMPLES_PER_S, SIZES, dtype=int))
    cuts = np.split(speech, np.cumsum(lengths))[:count]
    return [{"input_values": np.float32((x - x.mean()) / x.std())[None]} for x in cuts]


def piper_sentences(voice, count):
    """Each has its own number of phonemes. The noise is off, so that answers can be compared."""
    config = json.loads(Path(hf_hub_download(published.PIPER, f"{voice}.json")).read_text())
    id_of = {phoneme: number for phoneme, (number,) in config["phoneme_id_map"].items()}
    noise, length, duration_noise = 0, 1, 0
    scales, by_length = np.float32([noise, length, duration_noise]), {}
    sentences = (x for text in paragraphs() for x in re.split(r"(?<=\.) ", text))
    plain = (x for x in sentences if re.fullmatch(r"[A-Z][a-z, ]{15,150}\.", x))
    while len(by_length) < count:
        command = ["espeak-ng", "-q", "--ipa", "-v", config["espeak"]["voice"], next(plain)]
        phonemes = " ".join(subprocess.check_output(command, encoding="utf-8").split())
        padded = (id_of[x] for each in f"^{phonemes}." if each in id_of for x in (each, "_"))
        ids = np.int64([[*padded, id_of["$"]]])
        feeds = {"input": ids, "input_lengths": np.int64([ids.size]), "scales": scales}
        by_length.setdefault(ids.size, feeds)
    return list(by_length.values())


def sequence(width, steps):
    """One request, in the layout of ONNX's recurrent operators."""
    return [{"x": normal(steps, 1, width)}]
