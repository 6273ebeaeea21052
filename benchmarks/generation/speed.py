"""SmolLM2-135M through the HTTP API, in turns with llama.cpp and onnxruntime-genai in process.

Each request has a new prompt, so no prefix is reused, and is decoded greedily.
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from tokenizers import Tokenizer

from benchmarks.generation.gguf_files import LLAMA_PYTHON, checkpoint_folder, gguf_file
from benchmarks.runtime.streams.inputs import paragraphs
from benchmarks.support.contenders import PAUSE_S
from benchmarks.support.daemon import own_daemon
from benchmarks.support.tables import bar, table
from tests.support.fused_models import GENAI_PYTHON, SMOLLM, smollm_path

PROMPT_TOKENS, NEW_TOKENS, CALLERS = 256, 64, 8
# For each of our --weights, llama.cpp's kinds of file and onnxruntime-genai's precisions.
PEERS = {
    None: (("F16", "BF16"), ("fp32",)),
    "int8": (("Q8_0",), ()),
    "int4": (("Q4_0",), ("int4",)),
}


def prompts():
    tokeniser = Tokenizer.from_file(str(checkpoint_folder(SMOLLM) / "tokenizer.json"))
    ids = tokeniser.encode("\n\n".join(paragraphs())).ids
    for start in np.random.default_rng(0).permutation(len(ids) - PROMPT_TOKENS):
        yield ids[start : start + PROMPT_TOKENS]


@contextmanager
def ours(weights, *flags):
    """The HTTP address of a daemon whose caches of compiled models and machine code are empty."""
    flags += ("--weights", weights) if weights else ()
    with (
        tempfile.TemporaryDirectory() as kernels,
        own_daemon(f"hf://{SMOLLM}", *flags, STC_KERNEL_CACHE=kernels) as daemon,
    ):
        yield daemon.http_address


async def stream(address, prompt, count):
    """The time at which each event with text came. A client that parsed them would take a core."""
    fields = {"model": SMOLLM.partition("/")[2], "prompt": prompt, "max_tokens": count}
    body = json.dumps(fields | {"stream": True, "temperature": 0, "ignore_eos": True}).encode()
    head = f"POST /v1/completions HTTP/1.0\r\nHost: {address}\r\nContent-Length: {len(body)}\r\n"
    reader, writer = await asyncio.open_connection(*address.rsplit(":", 1))
    writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
    events = [(time.perf_counter(), x) async for x in reader if x.startswith(b"data: {")]
    writer.close()
    choices = [(at, json.loads(line.removeprefix(b"data:"))["choices"][0]) for at, line in events]
    assert choices[-1][1]["finish_reason"] == "length"
    return [at for at, choice in choices if choice["text"]]


def rates(start, times):
    """Tokens a second, of prefill and of decode."""
    return PROMPT_TOKENS / (times[0] - start), (NEW_TOKENS - 1) / (times[-1] - times[0])


def one_caller(address, prompt):
    return rates(time.perf_counter(), asyncio.run(stream(address, prompt, NEW_TOKENS)))


def many_callers(address, texts):
    """Their tokens a second while all are decoding, and from the requests to the last token."""

    async def together():
        return await asyncio.gather(
            *(stream(address, next(texts), NEW_TOKENS) for _ in range(CALLERS))
        )

    start, streams = time.perf_counter(), asyncio.run(together())
    first, last = max(each[0] for each in streams), min(each[-1] for each in streams)
    within = sum(first < at <= last for each in streams for at in each)
    return within / (last - first), CALLERS * NEW_TOKENS / (max(map(max, streams)) - start)


@contextmanager
def peer(python, *arguments):
    command = [python, Path(__file__).with_name("peers.py"), *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as own:

        def run(prompt):
            print(json.dumps([prompt, NEW_TOKENS]), file=own.stdin, flush=True)
            return rates(0, json.loads(own.stdout.readline()))

        yield run


def compare(weights, threads, rounds, texts):
    """The median rates of each contender, by its name."""
    with ExitStack() as stack:
        kinds, precisions = PEERS[weights]
        peers = {f"llama.cpp {x}": (LLAMA_PYTHON, "llama", gguf_file(SMOLLM, x)) for x in kinds}
        peers |= {f"genai {x}": (GENAI_PYTHON, "genai", smollm_path(x).parent) for x in precisions}
        runs = {name: stack.enter_context(peer(*x, threads)) for name, x in peers.items()}
        for run in runs.values():  # They have loaded, and are warm. We are measured from the start.
            run(next(texts))
        address = stack.enter_context(ours(weights, f"--threads={threads}"))
        runs["ours"] = lambda prompt: one_caller(address, prompt)
        runs["together"] = lambda _: many_callers(address, texts)
        found = defaultdict(list)
        for _ in range(rounds):
            prompt = next(texts)
            for name, run in runs.items():
                time.sleep(PAUSE_S)
                found[name].append(run(prompt))
    return {name: tuple(map(median, zip(*own, strict=True))) for name, own in found.items()}


def first_token_s(weights, prompt):
    start = time.perf_counter()
    with ours(weights) as address:
        return asyncio.run(stream(address, prompt, 1))[0] - start


def memory_bytes_per_s(threads):
    arrays = [np.ones(256 << 20, np.uint8) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:

        def rate():
            start = time.perf_counter()
            list(pool.map(np.max, arrays))
            return sum(each.nbytes for each in arrays) / (time.perf_counter() - start)

        return max(rate() for _ in range(20))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    arguments, texts = parser.parse_args(), prompts()
    found = {
        (weights or "16-bit", threads): compare(weights, threads, arguments.rounds, texts)
        for weights in PEERS
        for threads in arguments.threads
    }
    rows, ratios = [], []
    for column, phase in enumerate(("Prefill", "Decode")):
        for case, own in found.items():
            peers = {name: x[column] for name, x in own.items() if " " in name}
            ratios.append(own["ours"][column] / max(peers.values()))
            listed = ", ".join(f"{name} {rate:.0f}" for name, rate in peers.items())
            rows.append([phase, *case, f"{own['ours'][column]:.0f}", listed, f"{ratios[-1]:.2f}"])
    table(["Tokens a second", "Weights", "Threads", "Ours", "Peers", "Over the fastest"], rows)
    print(bar("At least the fastest peer", min(ratios) >= 1), "\n")

    rows, gains = [], []
    for case, own in found.items():
        (prefill, decode), (decoding, whole) = own["ours"], own["together"]
        alone = NEW_TOKENS / (PROMPT_TOKENS / prefill + (NEW_TOKENS - 1) / decode)
        gains.append(decoding / decode)
        rows.append([*case, f"{decoding:.0f}", f"{gains[-1]:.2f}", f"{whole / alone:.2f}"])
    table(["Weights", "Threads", f"{CALLERS} callers", "Over one", "With prefill"], rows)
    print(bar("Three times one caller's decode", min(gains) >= 3), "\n")

    weights_bytes = (checkpoint_folder(SMOLLM) / "model.safetensors").stat().st_size
    for threads in arguments.threads:
        memory = memory_bytes_per_s(threads)
        share = found["16-bit", threads]["ours"][1] * weights_bytes / memory
        print(f"Memory, {threads} threads: {memory / 1e9:.0f} GB/s. 16-bit decode: {share:.0%}.")
    waits = {weights or "16-bit": first_token_s(weights, next(texts)) for weights in PEERS}
    print("From the command to a first token:", *(f"{k} {v:.1f} s" for k, v in waits.items()))
    print(bar("At most 15 s", max(waits.values()) <= 15))


if __name__ == "__main__":
    main()
