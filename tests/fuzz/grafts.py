"""Grows a stored graph by primitives that suit their operands, as the frontend might never."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from npu.compiler.ir import primitives as p
from npu.compiler.ir.graph import Node
from npu.compiler.storage import graph_format, kernel_format
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.functions import FUNCTIONS, REDUCTIONS, SCANS

_LENGTHS = [0, 1, 1, 2, 2, 3, 32, 33, 700]


def grafted(sections, rng):
    """The graph's section, with the new nodes as its outputs."""
    kernels = kernel_format.decode(sections["kernels"]) if "kernels" in sections else []
    weights = np.frombuffer(sections["weights"], np.uint8)
    graph = graph_format.decode(sections["graph"], weights, kernels)
    old, new = [*graph.inputs, *graph.outputs.values(), *rng.choices(graph.nodes, k=2)], []
    count = rng.randint(1, 6)
    while len(new) < count:
        x, y, z = rng.choices([*old, *new * 4], k=3)
        op, *operands = _proposal(rng.choice([x, *new[-1:]]), y, z, rng)
        with suppress(ValueError, IndexError):
            new.append(Node.make(op, tuple(operands), "graft", rng.random() < 0.5))
    outputs = {f"y{n}": each for n, each in enumerate([new[-1], rng.choice(new + old)])}
    return graph_format.encode(replace(graph, outputs=outputs))


def _proposal(x, y, z, rng):
    """A primitive and its operands."""
    axis, n, rank = rng.randrange(x.rank or 1), rng.choice(_LENGTHS), x.rank
    length, function = (*x.shape, n)[axis], rng.choice([*FUNCTIONS])
    axes, reduction = rng.sample(range(rank), rank), rng.choice([*REDUCTIONS])
    window = (tuple(rng.choices([1, 2], k=rank - 2)) for _ in range(3))
    indices = Node.make(p.Iota(rng.choice([n, length])))
    rows = Node.make(p.Iota(x.shape[0] if x.shape else n))
    zero = Node.make(p.Sizes((0,), x.dtype, (1, 1)))
    matrix = Node.make(p.Broadcast((dims.product(x.shape[axis:]), n)), (zero,))
    return rng.choice(
        [
            (p.Elementwise(function), *(x, rng.choice([x, y]))[: FUNCTIONS[function].arity]),
            (p.Elementwise(rng.choice(["cast", "bitcast"]), rng.choice([*DType])), x),
            (p.Elementwise("select"), y, x, rng.choice([x, z])),
            (p.Reduce(reduction, tuple(sorted(axes[: rng.randint(0, rank)]))), x),
            (p.Contract(0, rank - axis), x, matrix),
            (p.Contract(max(rank - 2, 0)), x, rng.choice([x, y])),
            (p.Gather(rng.random() < 0.5), x, rng.choice([indices, y])),
            (
                p.Scatter(rng.choice([None, reduction])),
                x,
                rng.choice([rows, y]),
                rng.choice([x, z]),
            ),
            (p.Scan(rng.choice([*SCANS]), axis), x),
            (p.Sort(rng.choice([n, length]), rng.random() < 0.5), x),
            (p.Fourier(rng.random() < 0.5), x),
            (p.Concat(axis), x, *rng.choices([x, y], k=rng.randrange(3))),
            (p.Reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))), x),
            (p.Reshape((*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])), x),
            (p.Transpose(tuple(axes)), x),
            (p.Broadcast(tuple(n if size == 1 else size for size in x.shape)), x),
            (p.Slice(axis, *rng.choice([(0, n), (1, length - 1), (length - 1, length, -1)])), x),
            (p.Window(*window), x),
            (indices.op,),
        ]
    )
