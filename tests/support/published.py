"""Published models and real inputs, for tests and benchmarks. All are cached outside the repo."""

import io
import subprocess
import wave
from pathlib import Path

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from tests.support.exports import exported

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCE_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET50 = "microsoft/resnet-50"
BERT = "google-bert/bert-base-uncased"
VIT = "google/vit-base-patch16-224"
DISTILGPT2 = "distilbert/distilgpt2"
WHISPER = "openai/whisper-tiny"
PIPER = "rhasspy/piper-voices"

SENTENCES = (
    "The train to Lisbon leaves at seven.",
    "Thank you!",
    "A compiler cuts each matrix into tiles that fit the small memory beside the multiplier.",
    "When the rain stopped, we walked down to the harbour, bought two mackerel from a fisherman "
    "and grilled them on the beach before the tide came in.",
    "How many moons does Jupiter have?",
)


def minilm_path():
    """MiniLM's ONNX file as published: opset 11, symbolic shapes and a mask of -3.4e38."""
    return Path(hf_hub_download(MINILM, "onnx/model.onnx"))


def minilm_inputs(sentences=SENTENCES, length=None):
    """A batch for MiniLM, padded to `length` tokens or else to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    tokenizer.enable_truncation(length or 512)
    rows = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def resnet50_path():
    """ResNet-50 as torch exports it: `pixel_values` [batch,3,224,224] to `logits` [batch,1000]."""
    return exported("resnet_50")


def photographs():
    """A cat, an espresso, a rocket and a motorcycle from scikit-image, prepared for ResNet-50."""
    motorcycle, _, _ = skimage.data.stereo_motorcycle()
    pictures = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket(), motorcycle]
    return prepared(pictures)


def calibration_pictures():
    """Eight other pictures, prepared likewise."""
    names = "astronaut", "camera", "coins", "hubble_deep_field", "immunohistochemistry", "retina"
    pictures = [getattr(skimage.data, name)() for name in (*names, "grass", "brick")]
    return prepared([np.dstack([x] * 3) if x.ndim == 2 else x for x in pictures])


def prepared(pictures):
    """A batch for ResNet-50."""
    return normalized(np.stack([_centre_crop(picture) for picture in pictures]))


def normalized(pixels):
    """From bytes in NHWC to NCHW, with ImageNet's mean and deviation."""
    scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def _centre_crop(picture):
    """The middle seven eighths of the shorter side, as a square of 224 pixels."""
    height, width, _ = picture.shape
    side = min(height, width) * 7 / 8
    left, top = (width - side) / 2, (height - side) / 2
    box = (left, top, left + side, top + side)
    return np.asarray(Image.fromarray(picture).resize((224, 224), Image.Resampling.BICUBIC, box))


def digit_rows(held_out):
    """scikit-learn's handwritten digits and their labels: the last 360, or all the others."""
    from sklearn.datasets import load_digits

    digits, part = load_digits(), slice(-360, None) if held_out else slice(-360)
    return np.float32(digits.images[part] / 16), digits.target[part]


def digit_pictures(rows, height=32, width=32):
    """Digits as pictures of three channels, enlarged a whole number of times."""
    return rows[:, None].repeat(3, 1).repeat(height // 8, 2).repeat(width // 8, 3)


def spoken(sentence):
    """By espeak-ng, at 16 kHz."""
    from scipy.signal import resample_poly

    sound = subprocess.run(["espeak-ng", "--stdout", sentence], check=True, capture_output=True)
    with wave.open(io.BytesIO(sound.stdout)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        return resample_poly(samples, 16_000, file.getframerate())


def log_mel(sounds):
    """Whisper's features, by its own extractor."""
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(WHISPER)
    return np.float32(extract(list(sounds), sampling_rate=16_000).input_features)


def speech(sentences):
    return log_mel(map(spoken, sentences))


def gpt2_inputs(text):
    """With an empty cache."""
    ids = Tokenizer.from_file(hf_hub_download(DISTILGPT2, "tokenizer.json")).encode(text).ids
    return {"input_ids": np.array([ids], np.int64), "past": np.zeros((12, 1, 12, 0, 64), "float32")}
