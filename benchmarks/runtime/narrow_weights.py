"""Models with 4-bit weights beside ONNX Runtime, interleaved, on the same threads."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import npu
from benchmarks.support.contenders import onnx_runtime, stream_npu, take_turn
from benchmarks.support.tables import bar, table
from tests.support import narrow_minilm, published
from tests.support.narrow_models import built, n_bits
from tests.support.onnx_models import (
    TOLERANCE,
    ModelBuilder,
    normal,
    oracle_session,
    relative_error,
)

# The feed-forward layers of a decoder. Together they are far larger than a CPU's cache.
WIDTH, HIDDEN, LAYERS = 2048, 8192, 8
TEXT = " ".join(published.SENTENCES * 4)
# An INT8 activation that rounds the other way moves all that follow.
INT8_TOLERANCE = 0.03


class Case(NamedTuple):
    name: str
    path: Path
    feeds: dict  # By the number of tokens.
    tolerance: float


def minilm(form, tokens):
    text = published.minilm_inputs([TEXT], max(tokens))
    feeds = {n: {name: x[:, :n] for name, x in text.items()} for n in tokens}
    tolerance = INT8_TOLERANCE if "int8" in form else TOLERANCE["fp16" if "16" in form else "fp32"]
    return Case(f"MiniLM {form}", narrow_minilm.path_of(form), feeds, tolerance)


def decoder(folder, has_int8_rows):
    m, level = ModelBuilder(21), 4 * has_int8_rows
    x = m.input("x", ["tokens", WIDTH])
    for seed in range(LAYERS):
        form = {"accuracy_level": level, "seed": seed}
        x = m.Add(x, n_bits(m, m.Tanh(n_bits(m, x, WIDTH, HIDDEN, **form)), HIDDEN, WIDTH, **form))
    (path := Path(folder, f"{level}.onnx")).write_bytes(built(m, x).SerializeToString())
    name = "Decoder q4" + ", INT8 activations" * has_int8_rows
    tolerance = INT8_TOLERANCE if has_int8_rows else TOLERANCE["fp32"]
    return Case(name, path, {1: {"x": normal(1, WIDTH)}}, tolerance)


def medians_ms(contenders, feeds, threads, rounds):
    times_ms = defaultdict(list)
    for run in contenders * rounds:
        times_ms[run] += take_turn(run, feeds, threads).times_ms
    return list(map(median, times_ms.values()))


def memory_row(case):
    sizes = case.path.stat().st_size, npu.compile(case.path).weights.nbytes
    ratio, cells = sizes[1] / sizes[0], (f"{each / 1e6:.1f}" for each in sizes)
    return [case.name, *cells, f"{ratio:.2f}", bar("At most 1.1", ratio <= 1.1)]


def time_rows(case, flags):
    compiled, exact = npu.compile(case.path), oracle_session(case.path)
    for threads in flags.threads:
        contenders = [stream_npu(compiled, threads), onnx_runtime(case.path, threads)]
        for tokens, feeds in case.feeds.items():
            error = relative_error(*contenders[0](feeds), *exact.run(None, feeds))
            assert error <= case.tolerance, f"{case.name} is {error:.1e} from ONNX Runtime"
            ours, theirs = medians_ms(contenders, feeds, threads, flags.rounds)
            cells = (f"{each:.2f}" for each in (ours, theirs, ours / theirs))
            yield [case.name, tokens, threads, *cells, bar("At most 1.2", ours <= 1.2 * theirs)]


def bandwidth_row(case, rounds):
    """One token on one thread, beside a pass over the same weights that does next to nothing."""
    compiled = npu.compile(case.path)
    words = compiled.weights.view(np.uint64)
    contenders = [stream_npu(compiled, 1), lambda _: np.bitwise_or.reduce(words)]
    times_ms = medians_ms(contenders, case.feeds[1], 1, rounds)
    return [case.name, *(f"{words.nbytes / each / 1e6:.1f}" for each in times_ms)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="*", default=["q4"], choices=narrow_minilm.FORMS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    flags = parser.parse_args()
    if min(flags.rounds, *flags.threads, *flags.tokens) < 1 or max(flags.tokens) > 512:
        parser.error("every number must be at least 1, and MiniLM takes at most 512 tokens")
    with tempfile.TemporaryDirectory() as folder:
        decoders = [decoder(folder, has_int8_rows) for has_int8_rows in (False, True)]
        cases = [minilm(form, flags.tokens) for form in flags.forms] + decoders
        table(["Model", "File, MB", "Weights in DDR, MB", "Ratio", "Bar"], map(memory_row, cases))
        headings = ["Model", "Tokens", "Threads", "stream-npu, ms", "ORT, ms", "Ratio", "Bar"]
        table(headings, (row for case in cases for row in time_rows(case, flags)))
        headings = ["Model", "Weights multiplied, GB/s", "Weights only read, GB/s"]
        table(headings, (bandwidth_row(case, flags.rounds) for case in decoders))


if __name__ == "__main__":
    main()
