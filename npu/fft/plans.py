"""FFT plans: each is a small model on the card, and they are kept in an LRU cache."""

import math
import os
import threading
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

from npu.compiler.compiled import CompiledModel
from npu.compiler.fourier import sides
from npu.compiler.fourier.stages import transform
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Input, fixed
from npu.compiler.passes.pack_weights import pool_constants
from npu.errors import DeviceFullError, DeviceMemoryError
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import format_size
from npu.isa.dtypes import Array, DType
from npu.isa.status import Status
from npu.isa.tile import Shape
from npu.runtime.device.clusters import visibility_settings
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.execution.outcomes import failure
from npu.runtime.programs.executables import Variant

MAX_PLANS = 16
# A limit on the sum of the plans' operands. A plan holds a few times its operand's size in DDR.
MAX_PLANNED_BYTES = 128 << 20
_ORIGIN = "fft"


class Pass(NamedTuple):
    """The transform along one axis."""

    axis: int
    length: int
    inverse: bool
    scale: float
    side: sides.Side


class Problem(NamedTuple):
    shape: Shape  # The last axis has the real and imaginary parts, or only the real.
    passes: tuple[Pass, ...]
    precision: str

    @property
    def size_bytes(self) -> int:
        shape = list(self.shape)
        for each in self.passes:
            shape[each.axis] = max(shape[each.axis], each.length)
        return math.prod(shape) * DType.FP32.size_bytes


def compile_problem(problem: Problem) -> CompiledModel:
    """Its input and output are flat, so an array may have more axes than a tensor can."""
    b, shape = Builder(_ORIGIN), list(problem.shape)
    x = source = b.emit(Input("x", DType.FP32, (math.prod(shape),)))
    for axis, length, inverse, scale, side in problem.passes:
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 : -1])
        x = b.reshape(x, (before, shape[axis], after, shape[-1]))
        x = b.transpose(x, (0, 2, 1, 3)) if after > 1 else b.squeeze(x, [2])
        half = problem.precision == "fp16"
        stages = partial(transform, inverse=inverse, scale=scale, half=half, origin=_ORIGIN)
        x = side(b, x, length, stages)
        shape[axis], shape[-1] = fixed(x.shape)[-2:]
        x = b.transpose(x, (0, 2, 1, 3)) if after > 1 else x
    graph = Graph((source,), {"y": b.reshape(x, (math.prod(shape),))})
    return CompiledModel(*pool_constants(graph), problem.precision)


class FftPlan:
    """A problem's program, loaded on this process's clusters. It reads the caller's array."""

    def __init__(self, problem: Problem, threads: int | None) -> None:
        self._clusters = held_clusters(os.environ)
        if problem.size_bytes > (ddr_bytes := self._clusters[0].spec.ddr_bytes):
            raise DeviceMemoryError(
                f"the transform is too large for a cluster's {format_size(ddr_bytes)} of DDR; "
                "use a shorter length, or transform the batch in parts"
            )
        self._model = LoadTarget(self._clusters, threads).load(compile_problem(problem))

    @property
    def is_stale(self) -> bool:
        return any(cluster.is_stale() for cluster in self._clusters)

    def run(self, x: Array) -> Array:
        variant = Variant((), self._clusters[0].spec, half=True)
        outcome, outputs = self._model.launch(self._clusters, [x.reshape(-1)], variant, None)
        if outcome.status is not Status.OK:
            raise failure(outcome)
        return outputs[0]


class PlanCache:
    """Thread-safe. An evicted plan's DDR is freed when its last run ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._plans: OrderedDict[tuple[Problem, object], FftPlan] = OrderedDict()

    def run(self, problem: Problem, x: Array, threads: int | None) -> Array:
        try:
            return self._plan(problem, threads).run(x)
        except DeviceFullError:
            self.clear()  # The other plans may be what fills the card.
        return self._plan(problem, threads).run(x)

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()

    def _plan(self, problem: Problem, threads: int | None) -> FftPlan:
        # Reading the cards' files for every call would take longer than most transforms.
        key = problem, (threads, visibility_settings())
        with self._lock:
            if key in self._plans and not self._plans[key].is_stale:
                self._plans.move_to_end(key)
                return self._plans[key]
        plan = FftPlan(problem, threads)
        with self._lock:
            self._plans[key] = plan
            self._plans.move_to_end(key)
            while len(self._plans) > 1 and self._is_over_full():
                self._plans.popitem(last=False)
        return plan

    def _is_over_full(self) -> bool:
        planned_bytes = sum(problem.size_bytes for problem, _ in self._plans)
        return len(self._plans) > MAX_PLANS or planned_bytes > MAX_PLANNED_BYTES


plans = PlanCache()
os.register_at_fork(after_in_child=plans.__init__)  # type: ignore[misc]
