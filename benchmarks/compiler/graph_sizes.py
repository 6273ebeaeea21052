"""How compiling grows with a graph: each of several shapes at a usual size, and at ten times that.

The figures are from ONNX to a session that has run once: CPU time, and the most memory that Python
and NumPy held. An argument chooses the rows whose names have it.
"""

import gc
import sys
import time
import tracemalloc

import numpy as np

import npu
from benchmarks.support.tables import table
from tests.support.onnx_models import ModelBuilder, normal

TOKENS, WIDTH, HEADS = 16, 64, 4
ROUNDS = 5


def weights(seed, rows=WIDTH, columns=WIDTH):
    return normal(rows, columns, seed=seed, scale=rows**-0.5)


def elementwise_chain(m, x, count):
    for number in range(count):
        x = m.Tanh(m.Add(x, number / count))
    return [x]


def dense_chain(m, x, count):
    for number in range(count):
        x = m.Tanh(m.MatMul(x, weights(number)))
    return [x]


def fan_of_outputs(m, x, count):
    return [m.Tanh(m.MatMul(x, weights(number))) for number in range(count)]


def joined_fan(m, x, count):
    return [m.Concat(*fan_of_outputs(m, x, count), axis=1)]


def summed_fan(m, x, count):
    return [m.Sum(*fan_of_outputs(m, x, count))]


def long_skips(m, x, count):
    """As in a U-Net, every result of the first half waits for the second."""
    kept = [x]
    for number in range(count // 2):
        kept.append(m.Tanh(m.MatMul(kept[-1], weights(number))))
    for number, skip in enumerate(reversed(kept)):
        x = m.Tanh(m.Add(m.MatMul(x if number else skip, weights(number)), skip))
    return [x]


def chain_of_views(m, x, count):
    for _ in range(count):
        x = m.Slice(x, [-1], [-WIDTH - 1], [1], [-1])
    return [m.Tanh(x)]


def transformer_layers(m, x, count):
    def normalised(x):
        return m.LayerNormalization(x, np.ones(WIDTH, np.float32))

    def heads(x, seed, order):
        return m.Transpose(m.Reshape(m.MatMul(x, weights(seed)), [TOKENS, HEADS, -1]), perm=order)

    for seed in range(0, 6 * count, 6):
        scores = m.MatMul(heads(x, seed, [1, 0, 2]), heads(x, seed + 1, [1, 2, 0]))
        mixed = m.MatMul(m.Softmax(m.Mul(scores, 0.25)), heads(x, seed + 2, [1, 0, 2]))
        mixed = m.Reshape(m.Transpose(mixed, perm=[1, 0, 2]), [TOKENS, WIDTH])
        x = normalised(m.Add(x, m.MatMul(mixed, weights(seed + 3))))
        hidden = m.Relu(m.MatMul(x, weights(seed + 4, WIDTH, 4 * WIDTH)))
        x = normalised(m.Add(x, m.MatMul(hidden, weights(seed + 5, 4 * WIDTH, WIDTH))))
    return [x]


def branches(m, x, count):
    for _ in range(count):
        arms = {
            name: m.subgraph(lambda inner, op=op, x=x: [inner.node(op, x)])
            for name, op in (("then_branch", "Tanh"), ("else_branch", "Neg"))
        }
        x = m.If(m.Greater(m.ReduceMax(x, keepdims=0), 0.0), **arms)
    return [x]


# With the usual count of each. BERT has 12 layers, and ResNet-50 about 120 nodes.
SHAPES = {
    "A chain of elementwise nodes": (elementwise_chain, 200),
    "A chain of dense layers": (dense_chain, 100),
    "A chain of views": (chain_of_views, 100),
    "A chain with long skips": (long_skips, 100),
    "A fan, to as many outputs": (fan_of_outputs, 100),
    "A fan, concatenated": (joined_fan, 100),
    "A fan, summed": (summed_fan, 100),
    "Transformer layers": (transformer_layers, 12),
    "A chain of branches": (branches, 20),
}


def model_of(write, count):
    m = ModelBuilder()
    return m.build(*write(m, m.input("x", [TOKENS, WIDTH]), count))


def compile_and_run(model):
    npu.InferenceSession(model, threads=1).run(None, {"x": normal(TOKENS, WIDTH)})


def cpu_seconds(model):
    gc.collect()
    start_s = time.process_time()
    compile_and_run(model)
    return time.process_time() - start_s


def peak_mib(model):
    """Tracing memory is slow, so it has a run of its own."""
    gc.collect()
    tracemalloc.start()
    compile_and_run(model)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 2**20


def row(name, write, count):
    models = model_of(write, count), model_of(write, 10 * count)
    for model in models:
        compile_and_run(model)  # LLVM's time depends on the kinds of kernel, not on their number.
    rounds = [[cpu_seconds(model) for model in models] for _ in range(ROUNDS)]
    nodes = [len(model.graph.node) for model in models]
    seconds, mib = np.median(rounds, axis=0), [peak_mib(model) for model in models]
    return (
        name,
        "{:,} and {:,}".format(*nodes),
        "{:.2f} and {:.2f} s".format(*seconds),
        f"{seconds[1] / seconds[0]:.1f}",
        "{:.1f} and {:.1f} MiB".format(*mib),
        f"{mib[1] / mib[0]:.1f}",
    )


if __name__ == "__main__":
    chosen = (row(name, *each) for name, each in SHAPES.items() if "".join(sys.argv[1:]) in name)
    table(("Graph", "Nodes", "CPU time", "Times", "Peak memory", "Times"), chosen)
