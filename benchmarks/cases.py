"""The models that the benchmarks run, each with one real input."""

from pathlib import Path
from typing import NamedTuple

from tests import published


class Case(NamedTuple):
    name: str
    path: Path
    feeds: dict


def cases():
    sentence = published.minilm_inputs(published.SENTENCES[3:4], length=128)
    photograph = {"pixel_values": published.photographs()[:1]}
    return [
        Case("MiniLM, 1 x 128 tokens", published.minilm_path(), sentence),
        Case("ResNet-50, 1 image", published.resnet50_path(), photograph),
    ]
