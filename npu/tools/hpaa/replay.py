"""Runs a graph on the card one primitive at a time in FP32, optionally rounding to FP16."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input
from npu.compiler.lowering.expansion.specialise import specialise
from npu.compiler.partition.stages import Segment, find_stages
from npu.compiler.passes.pack_weights import pool_constants
from npu.hardware.access.holder import held_clusters
from npu.isa.dtypes import Array
from npu.runtime.execution.flow import ControlFlowRun
from npu.runtime.execution.load_target import TransientModel
from npu.runtime.programs.signature import Sizes

# What is kept of the value of a node that the FP16 program would round.
Store = Callable[[Node, Array], Array]


class Replay:
    """`rounded` are the origins of nodes stored in FP16, and `peaks` their largest magnitudes."""

    def __init__(self, rounded: Collection[str]) -> None:
        self.peaks: dict[str, float] = defaultdict(float)
        self._rounded = rounded
        self._cluster = held_clusters(os.environ)[0]
        self._models: dict[Hashable, TransientModel] = {}

    def noting_peak(self, node: Node, value: Array) -> Array:
        if node.data is None:
            peak = np.abs(value).max(initial=0, where=np.isfinite(value))
            self.peaks[node.origin] = max(self.peaks[node.origin], float(peak))
        return value

    def run(self, store: Store, graph: Graph, sizes: Sizes, inputs: Sequence[Array]) -> list[Array]:
        def run_segment(segment: Segment, sizes: Sizes, inputs: Sequence[Array]) -> list[Array]:
            values = dict(zip(segment.graph.inputs, inputs, strict=True))
            uses, lengths = segment.graph.use_counts.copy(), dict(sizes)
            for node in segment.graph.nodes[len(inputs) :]:
                value = self._apply(node, [values[x] for x in node.inputs], lengths)
                values[node] = store(node, value) if node.origin in self._rounded else value
                uses.subtract(node.inputs)
                for dead in {x for x in node.inputs if not uses[x]}:
                    del values[dead]
            return [values[node] for node in segment.graph.outputs.values()]

        stages = find_stages(graph)
        if graph.is_straight_line:
            return run_segment(stages.segments[0], sizes, inputs)
        flow = ControlFlowRun(run_segment, sizes, self._cluster.spec.ddr_bytes)
        return list(flow.run(graph, stages.main, inputs).values())

    def _apply(self, node: Node, operands: Sequence[Array], sizes: Mapping[str, int]) -> Array:
        if node.data is not None:
            return node.data.astype(node.dtype.numpy, copy=False)
        given = tuple(Input(str(n), x.dtype, operands[n].shape) for n, x in enumerate(node.inputs))
        key = (node.op, given, tuple(sizes[name] for name in sorted(node.symbols)))
        if key not in self._models:
            inputs = tuple(map(Node.make, given))
            graph = specialise(Graph(inputs, {"": Node.make(node.op, inputs)}), sizes)
            self._models[key] = TransientModel(CompiledModel(*pool_constants(graph), "fp32"))
        with self._models[key].loaded_on(self._cluster) as model:
            return model.run({str(n): x for n, x in enumerate(operands)})[""]


def in_fp32(_: Node, value: Array) -> Array:
    return value


def in_fp16(_: Node, value: Array) -> Array:
    with np.errstate(over="ignore"):
        return value.astype(np.float16).astype(value.dtype)
