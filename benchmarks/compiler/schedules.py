"""Cliffs in the modelled time over batches and lengths, and memory scopes beside their optimum.

All of it is modelled, and so is the same on any host.
"""

from functools import partial
from itertools import combinations

import npu
from benchmarks.compiler.estimates import BERT_INPUTS
from benchmarks.support.tables import table
from npu.hardware.spec import STCP920
from npu.tools.estimate.figures import estimate
from tests.support.exports import exported
from tests.support.optimal_scopes import traffic_beside_the_optimum

BATCHES = range(1, 17)
SHOWN_BATCHES = (1, 2, 4, 5, 8, 12, 16)
BERT_LENGTHS = (32, 64, 128, 200, 256, 384, 512)
IMAGE = {"pixel_values": (3, 224, 224)}
# The title, the export, and the inputs' shapes after the batch.
CASES = [
    *((f"BERT-base, {n}", "bert_base", dict.fromkeys(BERT_INPUTS, (n,))) for n in BERT_LENGTHS),
    ("ViT-base", "vit_base", IMAGE),
    ("ResNet-50", "resnet_50", IMAGE),
    ("Whisper-tiny's encoder", "whisper_tiny_encoder", {"input_features": (80, 3000)}),
]


def latency_ms(compiled, items, batch):
    shapes = {name: (batch, *shape) for name, shape in items.items()}
    return estimate(compiled, shapes, STCP920).latency_ms


def row(title, export, items):
    compiled = npu.compile(exported(export), "fp16")
    ms = {batch: latency_ms(compiled, items, batch) for batch in BATCHES}
    over_larger = max(ms[a] / ms[b] for a, b in combinations(BATCHES, 2))
    over_parts = max(ms[b] / (ms[a] + ms[b - a]) for a, b in combinations(BATCHES, 2))
    pairs = traffic_beside_the_optimum(partial(latency_ms, compiled, items, 8))
    over_optimum = max(ours / max(least, 1) for ours, least in pairs)
    ratios = (f"{each:.2f}" for each in (over_larger, over_parts, over_optimum))
    return [title, *(f"{ms[batch]:.1f}" for batch in SHOWN_BATCHES), *ratios]


def main():
    ratios = ["over a larger batch", "over its two parts", "traffic over the optimum"]
    table(["model", *(f"{n}, ms" for n in SHOWN_BATCHES), *ratios], (row(*each) for each in CASES))


if __name__ == "__main__":
    main()
