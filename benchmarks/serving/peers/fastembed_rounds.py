"""fastembed, in the libraries' environment. It answers each pickled request on its input."""

import pickle
import sys
import time

from tests.support.libraries import workloads


def main():
    threads, max_tokens = map(int, sys.argv[1:])
    construct, _, _ = workloads.fastembed()
    model = construct(threads=threads)
    model.model.tokenizer.enable_truncation(max_tokens)
    while sys.stdin.buffer.peek():
        texts, options = pickle.load(sys.stdin.buffer)
        start = time.perf_counter()
        vectors = list(model.embed(texts, **options))
        seconds = time.perf_counter() - start
        pickle.dump((seconds, [each.tolist() for each in vectors]), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
