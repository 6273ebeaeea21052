"""The models that the benchmarks run, each with a real input. Nothing is made until it is used."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType

import npu
from tests.support import published
from tests.support.exports import exported
from tests.support.quantisers import quantise_statically


@dataclass
class Case:
    name: str
    make_path: Callable[[], Path]
    make_feeds: Callable[[], dict]
    original: "Case | None" = None  # Of an INT8 case: the model before it was quantised.
    make_ours: Callable | None = None  # If we run something other than the peers' file.

    @cached_property
    def path(self):
        return self.make_path()

    @cached_property
    def feeds(self):
        return self.make_feeds()

    @cached_property
    def ours(self):
        """What `npu.InferenceSession` is given."""
        return self.make_ours() if self.make_ours else self.path

    @property
    def is_int8(self):
        return self.original is not None


def sentence(tokens):
    """MiniLM has BERT's vocabulary."""
    return published.minilm_inputs(published.SENTENCES[3:4], length=tokens)


def passage(tokens):
    """Without padding, whose keys attention would skip."""
    return published.minilm_inputs([" ".join(published.SENTENCES * tokens)], length=tokens)


def photographs(count):
    return {"pixel_values": np.resize(published.photographs(), (count, 3, 224, 224))}


def resnet_50_qdq():
    """As ONNX Runtime's `quantize_static` writes it."""
    runs = [{"pixel_values": x[None]} for x in published.calibration_pictures()]
    settings = {"per_channel": True, "activation_type": QuantType.QUInt8}
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "model.onnx")
        return quantise_statically(RESNET.path, target, runs, **settings).read_bytes()


def calibrated_resnet_50():
    samples = {"pixel_values": published.calibration_pictures()}
    return npu.compile(RESNET.path, "int8", calibration=samples)


def quantised_minilm_path():
    return Path(hf_hub_download(published.MINILM, "onnx/model_quantized.onnx"))


_photograph, _tokens = partial(photographs, 1), partial(sentence, 128)
MINILM = Case("MiniLM, 1 x 128 tokens", published.minilm_path, _tokens)
RESNET = Case("ResNet-50, 1 image", published.resnet50_path, _photograph)
BERT = Case("BERT-base, 1 x 128 tokens", partial(exported, "bert_base"), _tokens)
LONG_BERT = Case("BERT-base, 1 x 512 tokens", BERT.make_path, partial(passage, 512))


def cases():
    mobilenet = partial(exported, "random_mobilenet_v2")
    qdq = partial(exported, "resnet_50_qdq", "benchmarks.support.cases")
    return [
        RESNET,
        Case("ResNet-50, 8 images", published.resnet50_path, partial(photographs, 8)),
        BERT,
        LONG_BERT,
        Case("MiniLM, 1 x 16 tokens", published.minilm_path, partial(sentence, 16)),
        MINILM,
        Case("ViT-base, 1 image", partial(exported, "vit_base"), _photograph),
        Case("MobileNetV2 with random weights, 1 image", mobilenet, _photograph),
        Case("INT8 MiniLM, 1 x 128 tokens", quantised_minilm_path, _tokens, MINILM),
        Case("INT8 ResNet-50, the same QDQ file", qdq, _photograph, RESNET),
        Case("INT8 ResNet-50, our own calibration", qdq, _photograph, RESNET, calibrated_resnet_50),
    ]
