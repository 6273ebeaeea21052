"""The timing model beside the vendor's published results, and what each level of scheduling gains.

All but the wall time of `stc estimate` is modelled, and so is the same on any host.
"""

import json
import subprocess
import time
from typing import NamedTuple

from benchmarks.support.tables import table
from npu.compiler.options import LEVELS
from tests.support.daemons import STC
from tests.support.exports import exported

BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# Read off the chart in Zhan and Fan's paper on NeuralScale (CARRV 2021).
PAPERS_BERT_CYCLES = {"all": 7.6e6, "MME": 5.65e6, "VME": 2.9e6, "MTE": 3.0e6, "sysDMA": 5.9e6}


class Published(NamedTuple):
    title: str
    export: str
    shapes: list[str]
    per_s: int


BERT = Published("BERT-base, 8 x 128", "bert_base", [f"{x}=8x128" for x in BERT_INPUTS], 4192)
LONG_BERT = Published("BERT-base, 2 x 384", "bert_base", [f"{x}=2x384" for x in BERT_INPUTS], 822)
RESNET = Published("ResNet-50, batch 16", "resnet_50", ["pixel_values=16x3x224x224"], 8726)


def estimate(case, level):
    command = [STC, "estimate", exported(case.export), f"-O{level}", "--json"]
    command += [f"--shape={shape}" for shape in case.shapes]
    start = time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed) | {"wall_s": time.perf_counter() - start}


def beside_published(case, ours):
    rate = ours["throughput_per_s"]
    figures = f"{case.per_s:,}", f"{rate:,.0f}", f"{rate / case.per_s - 1:+.0%}"
    return [case.title, *figures, f"{ours['wall_s']:.1f} s"]


def bert_cycles(ours):
    busy = ours["busy_cycles"]
    cycles = {name.upper(): count for name, count in busy.items()}
    cycles |= {"all": ours["cycles"], "sysDMA": busy["dma_in"] + busy["dma_out"]}
    for name, papers in PAPERS_BERT_CYCLES.items():
        yield [name, f"{papers / 1e6:.2f} M", f"{cycles[name] / 1e6:.2f} M"]


def at_level(case, ours):
    moved = ours["link_bytes"]
    activations = moved["activations_from_ddr"] + moved["activations_to_ddr"]
    figures = f"{ours['latency_ms']:.2f} ms", f"{activations / 1e6:,.1f} MB"
    return [case.title, f"-O{ours['level']}", *figures]


def main():
    estimates = [
        (case, [estimate(case, level) for level in LEVELS]) for case in (BERT, LONG_BERT, RESNET)
    ]
    table(
        ["model", "published, a second", "modelled", "difference", "`stc estimate`, host time"],
        [beside_published(case, levels[-1]) for case, levels in estimates],
    )
    table(["BERT's busy cycles", "the paper", "modelled"], bert_cycles(estimates[0][1][-1]))
    table(
        ["model", "level", "modelled latency", "activations through DDR"],
        [at_level(case, ours) for case, levels in estimates for ours in levels],
    )


if __name__ == "__main__":
    main()
