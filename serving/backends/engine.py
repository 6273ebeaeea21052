"""Serves a built-in backend as a model."""

import time
from collections.abc import Callable

from npu.errors import InputError, quoted
from serving.backends.backend import Backend
from serving.core.declared import checked_inputs, rows_of
from serving.core.interface import ModelInterface, compatible
from serving.core.request import InferRequest
from serving.core.tensors import TensorHeader
from serving.engines.engine import DelegatingEngine, InferResult
from serving.telemetry.statistics import RunTiming


class BackendEngine(DelegatingEngine):
    """The statistics take each request for one run."""

    def __init__(
        self, backend: Backend, interface: ModelInterface, on_run: Callable[[RunTiming], None]
    ) -> None:
        self._backend, self._interface, self._on_run = backend, interface, on_run

    async def infer(self, request: InferRequest) -> InferResult:
        names = self._interface.output_names(request.outputs)
        inputs = checked_inputs(self._interface, request.inputs)
        started_ns = time.monotonic_ns()
        outputs, npc_cluster = await self._backend.run(inputs)
        for name in names:
            view, got = self._interface.outputs[name], TensorHeader.of(name, outputs[name])
            if got.datatype != view.datatype or not compatible(got.shape, view.model_shape):
                raise InputError(
                    f"output {quoted(name)}: these inputs give {got}, but the configuration "
                    f"says {view.datatype} {list(view.model_shape)}"
                )
        run = RunTiming(rows_of(self._interface, inputs), 0, time.monotonic_ns() - started_ns, 0)
        self._on_run(run)
        return InferResult({name: outputs[name] for name in names}, 0, run, npc_cluster)
