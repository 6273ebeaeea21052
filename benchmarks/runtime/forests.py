"""Forests of 100 trees beside ONNX Runtime, interleaved, on the same threads."""

import argparse
from collections import defaultdict
from statistics import median

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

from benchmarks.support.contenders import onnx_runtime, stream_npu, take_turn
from benchmarks.support.tables import bar, table
from tests.support.classical import assert_same
from tests.support.onnx_models import ModelBuilder

FEATURES, TRAINING_ROWS = 30, 2000
# Both have scikit-learn's default settings.
FORESTS = {
    "Random forest, unlimited depth": RandomForestClassifier(random_state=0),
    "Gradient boosting, depth 3": GradientBoostingClassifier(random_state=0),
}


def measure(model, feeds, threads, rounds):
    """Our median time in microseconds, and ONNX Runtime's. The scores of each turn are checked."""
    contenders = {"ours": stream_npu(model, threads), "theirs": onnx_runtime(model, threads)}
    expected, times_ms = onnx_runtime(model, 1)(feeds), defaultdict(list)
    for name, run in [*contenders.items()] * rounds:
        turn = take_turn(run, feeds, threads)
        times_ms[name] += turn.times_ms
        first = int(name == "theirs")  # On several threads, its own labels differ where votes tie.
        assert_same(turn.outputs[first:], expected[first:])
    return [1e3 * median(each) for each in times_ms.values()]


def one_operator():
    """Its time is that of any call."""
    m = ModelBuilder()
    return m.build(m.Relu(m.input("X", ["rows", FEATURES]))).SerializeToString()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 10, 100, 10_000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    flags = parser.parse_args()
    if min(flags.rounds, *flags.threads, *flags.batches) < 1:
        parser.error("every number must be at least 1")
    count = TRAINING_ROWS + max(flags.batches)
    x, y = make_classification(count, FEATURES, n_informative=FEATURES // 2, random_state=0)
    training, unseen = np.split(x.astype(np.float32), [TRAINING_ROWS])

    def row(name, model, batch, threads):
        ours, theirs = measure(model, {"X": unseen[:batch]}, threads, flags.rounds)
        return [name, f"{batch:,}", threads, f"{ours:,.0f}", f"{theirs:,.0f}"], ours / theirs

    def rows():
        for name, forest in FORESTS.items():
            forest.fit(training, y[:TRAINING_ROWS])
            # Without ZipMap, whose dicts would take longer than the trees.
            model = to_onnx(forest, training[:1], options={"zipmap": False}).SerializeToString()
            for batch in flags.batches:
                for threads in flags.threads:
                    cells, ratio = row(name, model, batch, threads)
                    yield [*cells, f"{ratio:.2f}", bar("At most 2", ratio <= 2)]
        cells, ratio = row("One Relu, for the cost of a call", one_operator(), 1, 1)
        yield [*cells, f"{ratio:.2f}", ""]

    table(["Model", "Batch", "Threads", "stream-npu, µs", "ORT, µs", "Ratio", "Bar"], rows())


if __name__ == "__main__":
    main()
