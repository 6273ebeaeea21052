"""A compiled model without its weights: enough for another process to compile its programs."""

from dataclasses import dataclass

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.primitives import Constant
from npu.compiler.multicluster.plan import UNSPLIT, SplitPlan, plan_split
from npu.compiler.storage import graph_format, kernel_format
from npu.hardware.spec import CardSpec
from npu.isa.memory import allocate
from npu.runtime.programs.cache import AnyExecutable, make_program
from npu.runtime.programs.executables import Variant


@dataclass(frozen=True)
class WeightlessModel:
    graph: bytes
    kernels: bytes
    precision: str
    level: int
    weights_bytes: int
    scalars: tuple[tuple[int, bytes], ...]  # By address. They become immediate operands.
    plan: SplitPlan = UNSPLIT

    @classmethod
    def of(cls, compiled: CompiledModel) -> "WeightlessModel":
        constants = (node.op for node in compiled.graph.nodes if isinstance(node.op, Constant))
        scalars = tuple((c.address or 0, c.data.tobytes()) for c in constants if c.data.size == 1)
        graph = graph_format.encode(compiled.graph)
        kernels = kernel_format.encode(graph_format.kernels_in(compiled.graph))
        weights_bytes = len(compiled.weights)
        return cls(graph, kernels, compiled.precision, compiled.level, weights_bytes, scalars)

    def make_program(self, variant: Variant) -> AnyExecutable:
        """Compile a variant for the JIT. The result can be pickled."""
        return make_program(self.plan.applied_to(self._compiled()), "jit", variant)

    def plan_split(self, count: int, spec: CardSpec) -> SplitPlan:
        return plan_split(self._compiled(), count, spec)

    def _compiled(self) -> CompiledModel:
        weights = allocate(self.weights_bytes)
        for address, data in self.scalars:
            weights[address : address + len(data)] = np.frombuffer(data, np.uint8)
        graph = graph_format.decode(self.graph, weights, kernel_format.decode(self.kernels))
        return CompiledModel(graph, weights, self.precision, level=self.level)
