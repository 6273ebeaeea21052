"""Runs a graph on the card one primitive at a time in FP32, with or without its rounding."""

import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Literal

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Input
from npu.compiler.lowering.expansion.specialise import specialise
from npu.compiler.partition.stages import Segment, find_stages
from npu.compiler.passes.pack_weights import pool_constants
from npu.hardware.access.holder import held_clusters
from npu.isa.dtypes import Array
from npu.runtime.execution.flow import ControlFlowRun
from npu.runtime.execution.load_target import TransientModel
from npu.runtime.programs.signature import Sizes
from npu.tools.hpaa.fake_quantisation import FakeQuantize
from npu.tools.hpaa.fp16_sums import Fp16Sums, in_fp16
from npu.tools.hpaa.report import Clipping

# The reference is exact too, and notes the peaks.
Mode = Literal["reference", "exact", "lossy"]


class Replay:
    """`rounded` are the origins of nodes stored in FP16, and `peaks` their largest magnitudes.

    The `summed` products accumulate in FP16. `clipping` is that of the latest lossy run.
    """

    def __init__(self, rounded: Collection[str], summed: Collection[str]) -> None:
        self.peaks: dict[str, float] = defaultdict(float)
        self.clipping = Clipping()
        self._rounded, self._summed = rounded, summed
        self._cluster = held_clusters(os.environ)[0]
        self._models: dict[Hashable, TransientModel] = {}
        self._fp16_sums = Fp16Sums(self._cluster)

    def is_lossy(self, node: Node) -> bool:
        origin = node.origin
        return (
            origin in self._rounded or origin in self._summed or isinstance(node.op, FakeQuantize)
        )

    def run(self, mode: Mode, graph: Graph, sizes: Sizes, inputs: Sequence[Array]) -> list[Array]:
        def run_segment(segment: Segment, sizes: Sizes, inputs: Sequence[Array]) -> list[Array]:
            values = dict(zip(segment.graph.inputs, inputs, strict=True))
            uses, lengths = segment.graph.use_counts.copy(), dict(sizes)
            for node in segment.graph.nodes[len(inputs) :]:
                values[node] = self._value(mode, node, [values[x] for x in node.inputs], lengths)
                uses.subtract(node.inputs)
                for dead in {x for x in node.inputs if not uses[x]}:
                    del values[dead]
            return [values[node] for node in segment.graph.outputs.values()]

        if mode == "lossy":
            self.clipping = Clipping()
        stages = find_stages(graph)
        if graph.is_straight_line:
            return run_segment(stages.segments[0], sizes, inputs)
        flow = ControlFlowRun(run_segment, sizes, self._cluster.spec.ddr_bytes)
        return list(flow.run(graph, stages.main, inputs).values())

    def _value(
        self, mode: Mode, node: Node, operands: Sequence[Array], sizes: Mapping[str, int]
    ) -> Array:
        if isinstance(op := node.op, FakeQuantize):
            if mode != "lossy":
                return op.in_floats(operands[0])
            value, clipped = op.in_integers(*operands)
            if node.inputs[0].value is None:  # A weight's scale always covers it.
                self.clipping = self.clipping.plus(Clipping(clipped, value.size))
            return value
        if mode == "lossy" and node.origin in self._summed and isinstance(op, Contract):
            return self._fp16_sums.product(op, *operands)
        value = self._apply(node, operands, sizes)
        if mode == "reference" and node.data is None and self.is_lossy(node):
            peak = np.abs(value).max(initial=0, where=np.isfinite(value))
            self.peaks[node.origin] = max(self.peaks[node.origin], float(peak))
        return in_fp16(value) if mode == "lossy" and node.origin in self._rounded else value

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
