"""Streams of requests whose shapes are all new, and loading, beside ONNX Runtime.

Every trial is a new session in a new process, with default settings and an empty kernel cache.
Nothing is warmed up. Each figure is the median of the rounds, and a ratio that of each round's own.
"""

import argparse
import os
import re
import tempfile
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.runtime.streams import trials
from benchmarks.runtime.streams.cases import MINILM_LOADING, NARROW, STREAMS, WIDE
from benchmarks.runtime.streams.trials import AFTERWARDS_S, TrialError, in_new_process
from benchmarks.support.answers import relative_error
from benchmarks.support.tables import bar, table

MOST_LOADING_S, MOST_LOWERING_RATIO = 5, 2
LOADING = "Loading MiniLM from ONNX"
LOWERING = "Lowering ten times the weights"
STREAM_HEADINGS = (
    *("Stream", "Threads", "stream-npu, s", "ONNX Runtime, s", "Ratio", "Bar"),
    *("CPU: ours, theirs, s", f"Our CPU in the next {AFTERWARDS_S} s", "Loading: ours, theirs, s"),
    "Worst relative L2",
)
LOADING_HEADINGS = (
    *("Loading", "Threads", "Session, s", "Plus a first run, less a second, s"),
    *("ONNX Runtime's, s", "Bar"),
)


@contextmanager
def empty_kernel_cache():
    with tempfile.TemporaryDirectory() as folder:
        yield {"STC_KERNEL_CACHE": folder}


def worst_error(case, ours, peer):
    """Of all the answers. Integers, such as tokens, must be equal."""
    worst = 0
    for own, theirs in zip(ours.passes, peer.passes, strict=True):
        for number, answers in enumerate(zip(own.answers, theirs.answers, strict=True)):
            for found, expected in zip(*answers, strict=True):
                worst = max(worst, _error(found, expected, case.tolerance, f"answer {number}"))
    return worst


def _error(found, expected, tolerance, what):
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        forms = (f"{x.dtype}{list(x.shape)}" for x in (found, expected))
        raise TrialError(f"{what} is {', not '.join(forms)}")
    if expected.dtype.kind != "f":
        if not np.array_equal(found, expected):
            raise TrialError(f"{what} is {found.tolist()}, not {expected.tolist()}")
        return 0
    error = relative_error(found, expected)
    if not error <= tolerance:  # A NaN is wrong too.
        raise TrialError(f"{what} is wrong, with a relative L2 of {error:.1e}")
    return error


def in_process(case, paths, inputs, threads, environment, compile_first=False):
    """A round: our trial, and a list of ONNX Runtime's."""
    rest = inputs, len(case.bars), threads
    ours = in_new_process(trials.stream_npu, paths, case.play, *rest, compile_first, **environment)
    return ours, [in_new_process(trials.onnx_runtime, paths, case.peer_play or case.play, *rest)]


def through_daemon(case, paths, inputs, cores, environment):
    """The daemon shares these cores with its callers. ONNX Runtime tries each way to use them."""
    passes, on_cores = len(case.bars), partial(in_new_process, cores=cores)
    ours = on_cores(trials.daemon, paths, inputs, passes, case.callers, **environment)
    ways = {(1, cores), (cores, 1), (case.callers, 1), (case.callers, cores)}
    return ours, [
        on_cores(trials.onnx_runtime, paths, partial(trials.concurrently, n), inputs, passes, each)
        for n, each in sorted(ways)
    ]


def stream_rows(case, threads, rounds):
    paths, inputs = case.paths(), case.inputs(case.count)
    play_round, figures, error = through_daemon if case.callers else in_process, [], 0
    for _ in range(rounds):
        with empty_kernel_cache() as environment:
            ours, peers = play_round(case, paths, inputs, threads, environment)
        error = max(error, worst_error(case, ours, peers[0]))
        figures.append([_figures(ours, peers, number) for number in range(len(case.bars))])
    for number, medians in enumerate(np.median(figures, axis=0)):
        own_s, peer_s, ratio, own_cpu_s, peer_cpu_s, afterwards_s, *loading_s = medians
        most, is_last = case.bars[number], number == len(case.bars) - 1
        yield [
            case.name + (f", pass {number + 1}" if len(case.bars) > 1 else ""),
            *(threads, f"{own_s:.3f}", f"{peer_s:.3f}", f"{ratio:.2f}"),
            bar(f"At most {most}", ratio <= most) if most else "",
            f"{own_cpu_s:.2f}, {peer_cpu_s:.2f}",
            f"{afterwards_s:.2f}" if is_last else "",
            "" if number else ", ".join(f"{x:.2f}" for x in loading_s),
            f"{error:.1e}",
        ]


def _figures(ours, peers, number):
    peer = min(peers, key=lambda trial: trial.passes[number].wall_s)
    own, theirs = ours.passes[number], peer.passes[number]
    return [
        *(own.wall_s, theirs.wall_s, own.wall_s / theirs.wall_s),
        *(own.cpu_s, theirs.cpu_s, ours.cpu_afterwards_s, ours.loading_s, peer.loading_s),
    ]


def loading_times(case, threads, environment, compile_first=False):
    """The session alone; with the work that it leaves to its first run; and ONNX Runtime's."""
    inputs = case.inputs(case.count)
    ours, (peer,) = in_process(case, case.paths(), inputs, threads, environment, compile_first)
    worst_error(case, ours, peer)
    ready_s = (x.loading_s + x.passes[0].wall_s - x.passes[1].wall_s for x in (ours, peer))
    return ours.loading_s, *ready_s


def loading_rows(threads, rounds):
    figures = []
    for _ in range(rounds):
        with empty_kernel_cache() as environment:
            figures.append(loading_times(MINILM_LOADING, threads, environment))
    medians = np.median(figures, axis=0)
    verdict = bar(f"At most {MOST_LOADING_S} s", medians[1] <= MOST_LOADING_S)
    yield [LOADING, threads, *(f"{x:.2f}" for x in medians), verdict]


def lowering_rows(threads, rounds):
    """From the result of `npu.compile`. An extra round comes first, and warms the kernel cache."""
    with empty_kernel_cache() as environment:
        measure = partial(loading_times, threads=threads, environment=environment)
        _, *figures = (
            [measure(case, compile_first=True) for case in (NARROW, WIDE)]
            for _ in range(1 + rounds)
        )
    ratio = np.median([wide[1] / narrow[1] for narrow, wide in figures])
    verdict = bar(f"{ratio:.2f} times; at most {MOST_LOWERING_RATIO}", ratio <= MOST_LOWERING_RATIO)
    narrow, wide = ([f"{x:.2f}" for x in each[:2]] for each in np.median(figures, axis=0))
    yield [f"Lowering: {NARROW.name.lower()}", threads, *narrow, "", ""]
    yield [f"{LOWERING}: {WIDE.name.lower()}", threads, *wide, "", verdict]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=positive, default=3)
    add("--only", default="", metavar="REGEX", help="of the rows' names, in either case")
    add("--threads", type=positive, nargs="+", default=[1, 2])
    add("--limit", type=positive, metavar="N", help="at most N requests, tokens, rows or steps")
    arguments = parser.parse_args()
    if max(arguments.threads) > (cores := len(os.sched_getaffinity(0))):
        parser.error(f"--threads: this process may use only {cores} cores")
    return parser, arguments


def main():
    parser, arguments = parse_arguments()
    failures = []

    def rows(measures, width):
        """A case that fails does not stop the others."""
        for name, measure in measures:
            for threads in arguments.threads:
                try:
                    yield from measure(threads, arguments.rounds)
                except (TrialError, BrokenProcessPool) as error:
                    failures.append(f"{name}, threads={threads}: {error}")
                    yield [name, threads, "**failed**", *[""] * (width - 3)]

    is_chosen = re.compile(arguments.only, re.IGNORECASE).search
    cases = [x for x in STREAMS if is_chosen(x.name)]
    cases = [replace(x, count=min(x.count, arguments.limit or x.count)) for x in cases]
    loads = [x for x in ((LOADING, loading_rows), (LOWERING, lowering_rows)) if is_chosen(x[0])]
    if not cases and not loads:
        parser.error(f"--only: no row's name matches {arguments.only}")
    streams = [(case.name, partial(stream_rows, case)) for case in cases]
    for headings, measures in ((STREAM_HEADINGS, streams), (LOADING_HEADINGS, loads)):
        if measures:
            table(headings, rows(measures, len(headings)))
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
