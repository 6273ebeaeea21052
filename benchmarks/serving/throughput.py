"""MiniLM's throughput through the daemon, over the best that the same cores give in process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

import npu
from benchmarks.support.daemon import daemon_of, keep_busy
from benchmarks.support.tables import spread, table

# Rounds are long, since cores fall idle as the last batches of each one end.
ROUNDS, SENTENCES_PER_ROUND, WARM_UP_SENTENCES = 3, 128, 32
BATCH_SIZES = (1, 8)
CORES = len(os.sched_getaffinity(0))


def run_in_process(session, feeds, batch_size, callers, sentences):
    batch = {name: np.repeat(tensor, batch_size, axis=0) for name, tensor in feeds.items()}
    with ThreadPoolExecutor(callers) as pool:
        for _ in pool.map(lambda _: session.run(None, batch), sentences[::batch_size]):
            pass


def sentences_per_s(run_round):
    start = time.perf_counter()
    run_round(range(SENTENCES_PER_ROUND))
    return SENTENCES_PER_ROUND / (time.perf_counter() - start)


def report_throughput(case, repository, expected):
    """Gives the daemon's capacity, in requests a second."""
    in_process, served = {}, {}
    with ExitStack() as stack:
        for threads in sorted({1, CORES}):
            session = npu.InferenceSession(case.path, threads=threads)
            for size in BATCH_SIZES:
                in_process[f"In process, batches of {size}", threads] = partial(
                    run_in_process, session, case.feeds, size, CORES // threads
                )
            daemon = stack.enter_context(daemon_of(repository, "--threads", str(threads)))
            served["Through the daemon", threads] = partial(
                keep_busy, daemon.client, "minilm", case.feeds, expected
            )
        ways = in_process | served
        for run_round in ways.values():
            run_round(range(WARM_UP_SENTENCES))
        rounds = [list(map(sentences_per_s, ways.values())) for _ in range(ROUNDS)]

    rates = dict(zip(ways, np.transpose(rounds), strict=True))
    best = max(np.median(rates[way]) for way in in_process)
    table(
        [case.name, "Threads a run", "Sentences a second", "Of the best in process"],
        ([*way, spread(found), f"{np.median(found) / best:.0%}"] for way, found in rates.items()),
    )
    return max(np.median(rates[way]) for way in served)
