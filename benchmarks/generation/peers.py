"""Runs in a peer's environment, as `peers.py PEER MODEL THREADS`: greedy generation, in process.

For each line of input, which is JSON with a prompt's ids and a count, it prints the time at which
each of so many tokens came. It does no tokenising, detokenising or transport.
"""

import json
import sys
import time
from itertools import islice

import numpy as np

CONTEXT = 1024


def llama(path, threads):
    import llama_cpp

    model = llama_cpp.Llama(
        path,
        n_ctx=CONTEXT,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
    )

    def generate(prompt):
        model.reset()
        while True:
            model.eval(prompt)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            prompt = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield prompt[0]

    return generate


def genai(folder, threads):
    import onnxruntime_genai as og

    config = og.Config(folder)
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)

    def generate(prompt):
        search = og.GeneratorParams(model)
        search.set_search_options(do_sample=False, min_length=CONTEXT, max_length=CONTEXT)
        generator = og.Generator(model, search)
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


def main(peer, model, threads):
    generate = {"llama": llama, "genai": genai}[peer](model, int(threads))
    for line in sys.stdin:
        prompt, count = json.loads(line)
        start, tokens = time.perf_counter(), generate(prompt)
        timed = [time.perf_counter() - start for _ in islice(tokens, count)]
        print(json.dumps(timed), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
