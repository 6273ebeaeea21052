"""MiniLM on natural paragraphs: from text to vector through HTTP, beside two peers in process.

Each of the callers sends one paragraph at a time. The daemon has its default settings, and its
first round starts with the first request that it ever gets. ONNX Runtime has ready tokens, pools
nothing, and is warm. All take turns on the same paragraphs, and every vector is checked.
"""

import asyncio
import base64
import json
import os
import pickle
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

from benchmarks.runtime.streams.inputs import MINILM_TOKENS, minilm_paragraphs, paragraphs
from benchmarks.support.contenders import PAUSE_S, onnx_runtime
from benchmarks.support.daemon import TOLERANCE, own_daemon
from benchmarks.support.tables import bar, spread, table
from tests.support import published
from tests.support.libraries.launch import PYTHON
from tests.support.paths import REPOSITORY

CALLERS, ROUNDS, SORTED_BATCH = 8, 5, 8
LEAST_OF_ONNX_RUNTIME = 0.8
CORES = len(os.sched_getaffinity(0))
DAEMON = f"Through HTTP, {CALLERS} callers"


async def call_daemon(address, texts):
    """A lean client, since it shares the cores."""
    vectors, waiting = [None] * len(texts), enumerate(texts)
    request = {"model": published.MINILM.rpartition("/")[2], "encoding_format": "base64"}
    request["truncate"] = True  # The peers cut the longest paragraphs too.
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {address}\r\nContent-Type: application/json\r\n"

    async def caller():
        reader, writer = await asyncio.open_connection(*address.rsplit(":", 1))
        for number, text in waiting:
            body = json.dumps(request | {"input": text})
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
            assert headers.startswith(b"http/1.1 200"), answer
            encoded = json.loads(answer)["data"][0]["embedding"]
            vectors[number] = np.frombuffer(base64.b64decode(encoded), "<f4")
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return time.perf_counter() - start, vectors


def sorted_batches(requests):
    in_order = sorted(requests, key=lambda feeds: feeds["input_ids"].size)
    for start in range(0, len(in_order), SORTED_BATCH):
        batch = in_order[start : start + SORTED_BATCH]
        longest = batch[-1]["input_ids"].size
        yield {
            name: np.stack([np.pad(x[name][0], (0, longest - x[name].size)) for x in batch])
            for name in batch[0]
        }


def call_onnx_runtime(run, callers, requests):
    with ThreadPoolExecutor(callers) as pool:
        start = time.perf_counter()
        for _ in pool.map(run, requests) if callers > 1 else map(run, requests):
            pass
        return time.perf_counter() - start, None


def onnx_runtime_ways(requests):
    forms = {"one text": requests, f"sorted batches of {SORTED_BATCH}": [*sorted_batches(requests)]}
    for threads in sorted({CORES, 1}):
        run, callers = onnx_runtime(published.minilm_path(), threads), CORES // threads
        for form, feeds in forms.items():
            name = f"ONNX Runtime, {form}, callers x threads = {callers} x {threads}"
            yield name, partial(call_onnx_runtime, run, callers, feeds)


@contextmanager
def fastembed():
    module, pipe = "benchmarks.serving.peers.fastembed_rounds", subprocess.PIPE
    command = [PYTHON, "-m", module, str(CORES), str(MINILM_TOKENS)]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=pipe, stdout=pipe) as process:

        def embed(texts, **options):
            pickle.dump((texts, options), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield embed


def expected_vectors(requests):
    run = onnx_runtime(published.minilm_path(), CORES)
    means = np.stack([run(feeds)[0][0].mean(0) for feeds in requests])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def texts_per_s(way, expected):
    time.sleep(PAUSE_S)
    seconds, vectors = way()
    if vectors is not None:
        np.testing.assert_allclose(vectors, expected, rtol=0, atol=TOLERANCE)
    return len(expected) / seconds


def main():
    if not PYTHON.exists():
        raise SystemExit("first run `make .venv-libraries/.installed`")
    texts = paragraphs()
    requests = minilm_paragraphs(len(texts))
    expected, in_process = expected_vectors(requests), dict(onnx_runtime_ways(requests))
    with fastembed() as embed, own_daemon(f"hf://{published.MINILM}") as daemon:
        library = {
            "fastembed, its default batches": partial(embed, texts),
            "fastembed, one text": partial(embed, texts, batch_size=1),
        }
        for way in (in_process | library).values():
            way()
        ways = {DAEMON: lambda: asyncio.run(call_daemon(daemon.http_address, texts))}
        ways |= in_process | library
        rounds = [[texts_per_s(way, expected) for way in ways.values()] for _ in range(ROUNDS)]
        runs, rows = (daemon.metric(f"stc_serving_batch_rows_{x}") for x in ("count", "sum"))

    tokens = np.mean([feeds["input_ids"].size for feeds in requests])
    print(f"{len(texts)} paragraphs of {tokens:.0f} tokens on average; {rows / runs:.1f} a step.\n")
    rates = dict(zip(ways, np.transpose(rounds), strict=True))
    table(
        ["MiniLM", "Texts a second", "First round"],
        ([name, spread(found), f"{found[0]:.1f}"] for name, found in rates.items()),
    )
    ours = min(rates[DAEMON][0], np.median(rates[DAEMON]))
    of_runtime, of_library = (
        ours / max(np.median(rates[name]) for name in peers) for peers in (in_process, library)
    )
    words = f"{of_runtime:.2f} of ONNX Runtime's best, at least {LEAST_OF_ONNX_RUNTIME}"
    print(bar(words, of_runtime >= LEAST_OF_ONNX_RUNTIME))
    print(bar(f"{of_library:.2f} of fastembed's best, over 1", of_library > 1))


if __name__ == "__main__":
    main()
