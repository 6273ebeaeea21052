"""Batched FP32 transforms of 2^20 points beside scipy.fft, interleaved, on the same threads."""

import argparse
from collections import defaultdict
from functools import partial
from statistics import median

import numpy as np
import scipy.fft

import npu
from benchmarks.support.contenders import take_turn
from benchmarks.support.tables import bar, table
from npu.compiler.fourier import sides
from npu.emulator.timing.pmu import count_cycles
from npu.fft.plans import Pass, Problem, compile_problem
from npu.hardware.spec import STCP920

POINTS = 1 << 20
LENGTHS = [1 << power for power in range(10, 21)]
CONTENDERS = {"stream-npu": npu.fft.fft, "scipy.fft": scipy.fft.fft}
MOST_ERROR = 2e-6


def card_ms(x):
    """Modelled, on one cluster."""
    passes = (Pass(1, x.shape[1], False, 1, sides.whole),)
    program = compile_problem(Problem((*x.shape, 2), passes, "fp32")).lower({}, STCP920)
    return count_cycles(program).total / STCP920.frequency_mhz / 1e3


def measure(x, threads, rounds):
    """Each contender's median time, and our error. Every turn's answer is checked."""
    expected, times_ms, errors = np.fft.fft(x.astype(np.complex128)), defaultdict(list), []
    for name, transform in [*CONTENDERS.items()] * rounds:
        turn = take_turn(partial(transform, workers=threads), x, threads)
        times_ms[name] += turn.times_ms
        # Not with BLAS, whose threads would go on spinning into the next turn.
        errors.append(
            (np.sum(abs(turn.outputs - expected) ** 2) / np.sum(abs(expected) ** 2)) ** 0.5
        )
        assert errors[-1] <= MOST_ERROR, f"{name} is wrong at the length {x.shape[1]}"
    return *map(median, times_ms.values()), errors[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    flags = parser.parse_args()
    if min(flags.rounds, *flags.threads, *flags.lengths) < 1 or max(flags.lengths) > POINTS:
        parser.error(f"every number must be at least 1, and a length at most {POINTS}")
    noise = np.random.default_rng(0).standard_normal(2 * POINTS, np.float32).view(np.complex64)
    ratios = defaultdict(dict)

    def rows():
        for length in flags.lengths:
            x = noise[: POINTS // length * length].reshape(-1, length)
            modelled = f"{card_ms(x):.2f}"
            for threads in flags.threads:
                ours, theirs, error = measure(x, threads, flags.rounds)
                ratio = ratios[threads][length] = ours / theirs
                times = f"{ours:.1f}", f"{theirs:.1f}", f"{ratio:.2f}"
                yield [f"{len(x):,} x {length:,}", threads, *times, modelled, f"{error:.1e}"]

    def summary():
        for threads, found in ratios.items():
            length, worst = max(found.items(), key=lambda each: each[1])
            bars = f"{bar('At most 2', worst <= 2)}; {bar('goal 1', worst <= 1)}"
            yield [f"The worst ratio: length {length:,}, threads={threads}", f"{worst:.2f}", bars]

    hosts = [f"{name}, host ms" for name in CONTENDERS]
    headings = ["Batch x length", "Threads", *hosts, "Ratio", "Card ms, modelled", "Relative L2"]
    table(headings, rows())
    table(["Summary", "Measured", "Bar"], summary())


if __name__ == "__main__":
    main()
