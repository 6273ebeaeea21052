"""What long MiniLM requests, abandoned or not, cost a caller with short ones."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from itertools import starmap

import numpy as np
import onnxruntime
import tritonclient.grpc.aio as grpc
import tritonclient.http.aio as http
from tritonclient.utils import InferenceServerException

from benchmarks.serving.misuse.bystanders import Caller, http_inputs
from benchmarks.support.cases import MINILM, sentence
from benchmarks.support.daemon import check, cpu_s, daemon_of, repository_of
from benchmarks.support.tables import bar, table
from tests.support.daemons import triton_inputs

LONG_ROWS, LONG_TOKENS, SHORT_TOKENS = 64, 512, 17
PATIENCE_S, ALONE_S, BESIDE_S = 1, 5, 30
AFTER_BAR_MS, BESIDE_BAR_MS, BESIDE_BAR_RATIO = 1000, 250, 5


def long_feeds():
    return _repeated(sentence(LONG_TOKENS))


async def past_deadline(daemon, feeds):
    async with grpc.InferenceServerClient(daemon.address) as client:
        try:
            return await client.infer("minilm", triton_inputs(feeds), client_timeout=PATIENCE_S)
        except InferenceServerException as error:
            if error.status() != "StatusCode.DEADLINE_EXCEEDED":
                raise
    return None


async def cancelled(daemon, feeds):
    async with grpc.InferenceServerClient(daemon.address) as client:
        with suppress(TimeoutError):
            return await asyncio.wait_for(client.infer("minilm", triton_inputs(feeds)), PATIENCE_S)
    return None


async def closed(daemon, feeds):
    async with http.InferenceServerClient(daemon.http_address) as client:
        with suppress(TimeoutError):
            return await asyncio.wait_for(client.infer("minilm", http_inputs(feeds)), PATIENCE_S)
    return None


ABANDONINGS = {
    "A gRPC deadline": [past_deadline],
    "A gRPC cancel": [cancelled],
    "A closed HTTP connection": [closed],
    "Nine at once, three in each way": [past_deadline, cancelled, closed] * 3,
}
IN_FLIGHT = {"One caller that loops them": 1, "One that keeps six in flight": 6}


def after_abandoning(run, daemon, time_short_ms, title, ways):
    async def abandon():
        return await asyncio.gather(*(way(daemon, feeds) for way in ways))

    feeds = long_feeds()
    assert not any(run(abandon())), "a long request ended before it was abandoned"
    time_ms, before_s = time_short_ms(), cpu_s(daemon.process.pid)
    time.sleep(1)
    used_s = cpu_s(daemon.process.pid) - before_s
    return [title, f"{time_ms:.0f}", f"{used_s:.2f}", bar("1 s", time_ms <= AFTER_BAR_MS)]


async def loop_long_requests(daemon, in_flight, expected):
    """For BESIDE_S. Gives how many were answered."""

    async def loop():
        nonlocal answered
        while True:
            check(await client.infer("minilm", inputs), expected)
            answered += 1

    inputs, answered = triton_inputs(long_feeds()), 0
    async with grpc.InferenceServerClient(daemon.address) as client:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(loop() for _ in range(in_flight))), BESIDE_S)
    return answered


def beside(run, daemon, during_short, rows, expected):
    def figures(timings):
        assert not timings.failures, timings.failures[0]
        return [timings.answered, *(f"{timings.percentile_ms(n):.0f}" for n in (50, 99))]

    with during_short() as timings:
        time.sleep(ALONE_S)
    yield ["None", "", *figures(*timings), ""]
    bar_ms = max(BESIDE_BAR_MS, BESIDE_BAR_RATIO * timings[0].percentile_ms(99))
    for title, in_flight in rows.items():
        with during_short() as timings:
            answered = run(loop_long_requests(daemon, in_flight, expected))
        is_met = timings[0].percentile_ms(99) <= bar_ms
        yield [title, answered, *figures(*timings), bar(f"p99 of {bar_ms:.0f} ms", is_met)]


def report_abandoned(chosen, bystanders):
    abandonings, loops = chosen("abandoned", ABANDONINGS), chosen("beside", IN_FLIGHT)
    if not (abandonings or loops):
        return
    feeds = sentence(SHORT_TOKENS)
    short_answer, long_answer = _answer(feeds), _repeated(_answer(sentence(LONG_TOKENS)))
    long, short = f"{LONG_ROWS} x {LONG_TOKENS}", f"1 x {SHORT_TOKENS}"
    with (
        repository_of(minilm=MINILM.path.read_bytes()) as models,
        daemon_of(models) as daemon,
        asyncio.Runner() as runner,  # grpc.aio reports a cancelled call to its loop even later.
    ):
        caller = Caller(daemon.address, daemon.http_address, "minilm", feeds, short_answer)
        time_short_ms = partial(bystanders.once, caller)
        time_short_ms()
        check(daemon.client.infer("minilm", triton_inputs(long_feeds())), long_answer)
        if abandonings:
            headings = [f"MiniLM {long}, abandoned in mid-run by", f"Then {short}, ms"]
            after = partial(after_abandoning, runner.run, daemon, time_short_ms)
            table(
                [*headings, "CPU in the next second, s", "Bar"], starmap(after, abandonings.items())
            )
        if loops:
            headings = [f"Requests of {long}", "Answered", f"{short}: answered", "p50, ms"]
            during_short = partial(bystanders.during, caller)
            figures = beside(runner.run, daemon, during_short, loops, long_answer)
            table([*headings, "p99, ms", "Bar"], figures)


def _answer(feeds):
    (hidden_state,) = onnxruntime.InferenceSession(MINILM.path).run(None, feeds)
    return {"last_hidden_state": hidden_state}


def _repeated(tensors):
    return {name: np.repeat(each, LONG_ROWS, axis=0) for name, each in tensors.items()}
