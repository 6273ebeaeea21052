"""What a new shape costs: MiniLM at 200 lengths, and distilgpt2 as its key-value cache grows."""

import os
import time
from pathlib import Path

import numpy as np
import onnxruntime

import npu
from tests import published
from tests.exports import exported
from tests.generation import generate

LENGTHS = range(8, 208)
TOKENS = 20


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def new_lengths():
    path = published.minilm_path()
    ours, peer = npu.InferenceSession(path), onnxruntime.InferenceSession(path)
    ours.run(None, published.minilm_inputs(published.SENTENCES[:1], LENGTHS.stop))
    costs_s, ratios, memory = [], [], []
    for length in np.random.default_rng(0).permutation(LENGTHS).tolist():
        feeds = published.minilm_inputs(published.SENTENCES[3:4], length)
        first_s, again_s, peer_s = (seconds(x.run, None, feeds) for x in (ours, ours, peer))
        costs_s.append(first_s - again_s)
        ratios.append(first_s / peer_s)
        memory.append(resident_mib())
    median, p99, worst = np.percentile(costs_s, [50, 99, 100])
    print(f"MiniLM, a new length: median {median:.2f} s, p99 {p99:.2f} s, worst {worst:.2f} s")
    print(f"    that first run over ONNX Runtime's: median {np.median(ratios):.0f} times")
    print("    MiB after 50, 100, 150 and 200:", ", ".join(f"{x:.0f}" for x in memory[49::50]))


def decoding():
    path, prompt = exported("distilgpt2"), published.gpt2_inputs(published.SENTENCES[0])
    ours, peer = npu.InferenceSession(path, "fp32"), onnxruntime.InferenceSession(path)
    sessions = {"new lengths": ours, "lengths seen before": ours, "ONNX Runtime": peer}
    generate(peer, prompt, TOKENS)
    time.sleep(1)  # Its threads spin for a while.
    times_s = {name: seconds(generate, x, prompt, TOKENS) / TOKENS for name, x in sessions.items()}
    for name, each_s in times_s.items():
        ratio = each_s / times_s["ONNX Runtime"]
        print(f"distilgpt2 in FP32, {name}: {1000 * each_s:.0f} ms a token ({ratio:.1f} times)")


if __name__ == "__main__":
    new_lengths()
    decoding()
