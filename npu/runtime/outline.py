"""A compiled model without its weights: enough for another process to make its programs."""

from dataclasses import dataclass

import numpy as np

from npu.compiler import graph_format
from npu.compiler.compiled import CompiledModel
from npu.compiler.primitives import Constant
from npu.isa.memory import allocate
from npu.runtime.programs import Executable, Variant, make_executable


@dataclass(frozen=True)
class Outline:
    graph: bytes
    precision: str
    level: int
    weights_bytes: int
    scalars: tuple[tuple[int, bytes], ...]  # By address. Instructions hold these themselves.

    @classmethod
    def of(cls, compiled: CompiledModel) -> "Outline":
        constants = (node.op for node in compiled.graph.nodes if isinstance(node.op, Constant))
        scalars = tuple((c.address or 0, c.data.tobytes()) for c in constants if c.data.size == 1)
        graph = graph_format.encode(compiled.graph)
        return cls(graph, compiled.precision, compiled.level, len(compiled.weights), scalars)

    def make_executable(self, variant: Variant) -> Executable:
        """For the JIT. The result can be pickled."""
        weights = allocate(self.weights_bytes)
        for address, data in self.scalars:
            weights[address : address + len(data)] = np.frombuffer(data, np.uint8)
        graph = graph_format.decode(self.graph, weights)
        compiled = CompiledModel(graph, weights, self.precision, level=self.level)
        return make_executable(compiled, "jit", variant)
