"""The daemon without a transport: which models it serves, and the life of a request."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from npu.errors import quoted
from npu.runtime.model import LoadedModel
from npu.runtime.signature import TensorInfo
from serving.errors import Outcome, ShuttingDownError, UnknownModelError, outcome_of
from serving.metrics import Metrics, ModelMetrics
from serving.scheduler import QueueLimits, Scheduler

_ONLY_VERSION = "1"


@dataclass(frozen=True)
class ServedModel:
    name: str
    version: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    scheduler: Scheduler
    metrics: ModelMetrics


class Core:
    """What every adapter calls. Use it from one event loop."""

    def __init__(
        self, models: Mapping[str, LoadedModel], metrics: Metrics, limits: QueueLimits
    ) -> None:
        self._metrics = metrics
        self._loaded = list(models.values())
        self._models = {
            name: _serve(name, model, metrics, limits) for name, model in models.items()
        }
        for served in self._models.values():
            served.metrics.ready.set_function(lambda: self.ready)
        self._draining = False
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def ready(self) -> bool:
        return not self._draining and all(model.working_clusters() for model in self._loaded)

    def model_ready(self, name: str, version: str) -> bool:
        try:
            self.find(name, version)
        except UnknownModelError:
            return False
        return self.ready

    def find(self, name: str, version: str) -> ServedModel:
        """An empty version means the newest."""
        model = self._models.get(name)
        if model is None:
            served = ", ".join(map(quoted, self._models))
            raise UnknownModelError(f"unknown model {quoted(name)}: the daemon serves {served}")
        if version not in ("", model.version):
            raise UnknownModelError(
                f'model {quoted(name)}: expected version "{model.version}", got {quoted(version)}'
            )
        return model

    @contextmanager
    def request(self, name: str, version: str) -> Iterator[ServedModel]:
        """The span of one inference request, in which an adapter decodes, runs and encodes it.

        However the block ends, the request is counted, and `drain` waits for it.
        """
        try:
            model = self.find(name, version)
        except UnknownModelError:
            self._metrics.unknown_model.inc()
            raise
        with _counted(model.metrics), self._admitted():
            yield model

    async def drain(self) -> None:
        """Refuse new requests, and return when the accepted ones have ended."""
        self._draining = True
        await self._idle.wait()
        for model in self._models.values():
            await model.scheduler.close()

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._draining:
            raise ShuttingDownError("the daemon is shutting down; try another one")
        self._in_flight += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()


def _serve(name: str, model: LoadedModel, metrics: Metrics, limits: QueueLimits) -> ServedModel:
    series = ModelMetrics(metrics, name, _ONLY_VERSION)
    scheduler = Scheduler(model, limits, series)
    return ServedModel(name, _ONLY_VERSION, model.inputs, model.outputs, scheduler, series)


@contextmanager
def _counted(metrics: ModelMetrics) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    except BaseException as error:
        metrics.requests[outcome_of(error)].inc()
        raise
    metrics.requests[Outcome.OK].inc()
    # Only answers are timed: refusals are instant, and would make an overload look fast.
    metrics.total_seconds.observe(time.perf_counter() - started)
