"""Libraries that are built on ONNX Runtime, used as their manuals show. See `launch.py`.

Each workload imports its library and makes its inputs. It returns a function that constructs the
library's object, one that calls it on an input, and the inputs, which differ in size.
"""

import io
import subprocess
import sys
import textwrap
import wave
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from tests.support.paths import REPOSITORY, TEST_CACHE

MINILM, WHISPER = "Xenova/all-MiniLM-L6-v2", "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = (
    "The train to Lisbon leaves at seven.",
    "A compiler cuts each matrix into tiles that fit the small memory beside the multiplier.",
    "Thank you very much!",
    "When the rain stopped, we walked down to the harbour and bought two fish.",
    "How many moons does Jupiter have?",
)
# Batches of one to five texts, which are up to about 60 tokens long.
BATCHES = [[" ".join(SENTENCES[first:last]) for first in range(last)] for last in (3, 1, 5, 2, 4)]


def minilm_folder():
    tokenizer = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    paths = [hf_hub_download(MINILM, x) for x in ("config.json", *tokenizer, "onnx/model.onnx")]
    return Path(paths[0]).parent


def optimum_encoder(**options):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder = minilm_folder()
    tokenize = partial(AutoTokenizer.from_pretrained(folder), padding=True, return_tensors="pt")
    load = ORTModelForFeatureExtraction.from_pretrained

    def call(model, texts):
        return {"states": model(**tokenize(texts)).last_hidden_state.numpy()}

    return partial(load, folder, subfolder="onnx", file_name="model.onnx", **options), call, BATCHES


def optimum_whisper(**options):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import WhisperProcessor, logging

    logging.set_verbosity_error()
    folder = _whisper_export()
    processor = WhisperProcessor.from_pretrained(WHISPER)

    def construct():
        model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_merged=True, **options)
        assert model.decoder.path.name == "decoder_model_merged.onnx"
        return model

    def call(model, sound):
        features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe")
        return {"text": processor.batch_decode(tokens, skip_special_tokens=True)}

    return construct, call, list(map(_spoken, SENTENCES[:3]))


def _whisper_export():
    folder = TEST_CACHE / "optimum-whisper-tiny"
    if not folder.exists():
        TEST_CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=TEST_CACHE) as staging:
            export = [Path(sys.executable).with_name("optimum-cli"), "export", "onnx"]
            task = ["--task", "automatic-speech-recognition-with-past"]
            subprocess.run([*export, "--model", WHISPER, *task, f"{staging}/files"], check=True)
            Path(staging, "files").rename(folder)
    return folder


def _spoken(sentence):
    """By espeak-ng, at 16 kHz."""
    with wave.open(
        io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", sentence]))
    ) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        moments = np.arange(0, len(samples), file.getframerate() / 16_000)
    return np.interp(moments, np.arange(len(samples)), samples)


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    construct = partial(TextEmbedding, MINILM, specific_model_path=str(minilm_folder()))
    return construct, lambda model, texts: {"vectors": list(model.embed(texts))}, BATCHES


def rapidocr():
    from rapidocr import RapidOCR

    def construct():
        return RapidOCR(params={"Global.log_level": "error"})

    def call(engine, page):
        found = engine(page)
        return {"text": found.txts, "scores": found.scores, "boxes": np.int32(found.boxes)}

    return construct, call, [_page(SENTENCES[first::2]) for first in (0, 1, 2)]


def _page(sentences):
    lines = textwrap.wrap(" ".join(sentences), 40)
    page = Image.new("RGB", (640, 400 + 40 * len(lines)), "white")
    font = ImageFont.load_default(28)
    ImageDraw.Draw(page).multiline_text((30, 30), "\n".join(lines), "black", font, spacing=24)
    return np.asarray(page)


def magika():
    from magika import Magika

    def call(model, path):
        found = model.identify_path(path)
        return {"label": str(found.output.label), "score": found.score}

    names = "README.md", "Makefile", "pyproject.toml", "npu/errors.py", "docs/images/report.png"
    return Magika, call, [REPOSITORY / name for name in names]


def piper():
    from piper import PiperVoice, SynthesisConfig

    repository, name = VOICE
    path, _ = (hf_hub_download(repository, each) for each in (name, f"{name}.json"))
    # Its noise comes from random numbers, which no two runtimes share.
    config = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)

    def call(voice, text):
        chunks = voice.synthesize(text, config)
        return {"sound": np.concatenate([each.audio_float_array for each in chunks])}

    return partial(PiperVoice.load, path), call, SENTENCES
