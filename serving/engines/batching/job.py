"""A request inside the batcher."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from npu.isa.tile import Shape
from serving.core.tensors import Tensors, string_bytes
from serving.engines.engine import InferResult


@dataclass(eq=False)
class Job:
    """Its tensors have passed their checks. Once its future is done, nobody waits for it."""

    inputs: Tensors
    output_names: Sequence[str]
    rows: int
    priority: int
    future: "asyncio.Future[InferResult]"
    batchable: bool = True
    timeout_s: float = math.inf
    queued_ns: int = field(default_factory=time.monotonic_ns)

    def __post_init__(self) -> None:
        self.string_bytes = sum(map(string_bytes, self.inputs.values()))
        self.size_bytes = self.string_bytes + sum(each.nbytes for each in self.inputs.values())
        self.shapes = {name: tensor.shape for name, tensor in self.inputs.items()}
        self.row_shapes = {name: shape[1:] for name, shape in self.shapes.items()}
        self.expires_ns = self.queued_ns + self.timeout_s * 1e9

    def shapes_at(self, rows: int) -> dict[str, Shape]:
        return {name: (rows, *shape) for name, shape in self.row_shapes.items()}

    def resolve(self, result: InferResult | Exception) -> None:
        if self.future.done():
            return
        if isinstance(result, Exception):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)
