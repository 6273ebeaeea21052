"""The daemon without a transport: what every adapter calls. Replies are in the protocol's JSON."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version as release_of
from typing import Any

from npu.errors import InputError, quoted
from serving.errors import (
    Outcome,
    QueueFullError,
    ShuttingDownError,
    UnavailableModelError,
    UnknownModelError,
    UnsupportedError,
    outcome_of,
)
from serving.models.reconciler import Control, Mode
from serving.models.registry import Catalog
from serving.models.served import ServedModel
from serving.peers.holders import Holders
from serving.telemetry.metrics import Metrics

Json = dict[str, Any]

_DISTRIBUTION = "stream-npu"
_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "schedule_policy")
# Each holds its whole request in memory while its model loads.
_MAX_WAITING_FOR_LOADS = 256


class Core:
    """Use it from one event loop."""

    def __init__(
        self, catalog: Catalog, control: Control, metrics: Metrics, holders: Holders | None = None
    ) -> None:
        self._catalog, self._control, self._metrics = catalog, control, metrics
        self._holders = holders
        self._release = release_of(_DISTRIBUTION)
        self._started = self._leaving = self._draining = False
        self._waiting_for_loads = 0

    async def start(self) -> None:
        """Load the models that readiness needs. Later loads leave readiness alone."""
        await self._control.start()
        self._started = True

    def turn_unready(self) -> None:
        """Send traffic elsewhere, but answer what still comes."""
        self._leaving = True

    async def drain(self) -> None:
        """Refuse new requests, and return when the accepted ones have ended."""
        self._leaving = self._draining = True
        await self._control.finish_loads()
        await self._catalog.drain()

    @property
    def ready(self) -> bool:
        return self._started and not self._leaving and self._catalog.has_working_cluster()

    @property
    def leaving(self) -> bool:
        return self._leaving

    def can_run(self, name: str) -> bool:
        return not self._draining and self._catalog.can_run(name)

    def served(self) -> list[ServedModel]:
        return self._catalog.served()

    def model_ready(self, name: str, version: str) -> bool:
        try:
            served = self._catalog.find(name, version)
        except UnknownModelError:
            return False
        return self.ready and served.model.can_run()

    def server_metadata(self) -> Json:
        control = ["model_repository"] if self._control.mode is Mode.EXPLICIT else []
        extensions = sorted([*_EXTENSIONS, "statistics", *control])
        return {"name": _DISTRIBUTION, "version": self._release, "extensions": extensions}

    async def metadata(self, name: str, version: str) -> Json:
        model = await self._find(name, version)
        versions = [model.version] if version else [m.version for m in self._catalog.served(name)]
        described = model.interface.metadata()
        return {"name": name, "versions": versions, "platform": _PLATFORM, **described}

    async def config(self, name: str, version: str) -> Json:
        described = (await self._find(name, version)).interface.configuration()
        return {"name": name, "platform": _PLATFORM, "backend": _DISTRIBUTION, **described}

    def statistics(self, name: str, version: str) -> list[Json]:
        """Of one version, of every version of a model or, with no name, of all."""
        found = [self._loaded(name, version)] if name else []
        models = found if name and version else self._catalog.served(name or None)
        return [{"name": m.name, "version": m.version, **m.statistics.report()} for m in models]

    async def index(self, ready_only: bool) -> list[Json]:
        entries = await self._control.index()
        return [each for each in entries if each["state"] == "READY" or not ready_only]

    async def load(self, name: str, parameters: Mapping[str, object]) -> None:
        self._check_open()
        for key in parameters.keys() - {"config"}:
            raise UnsupportedError(f"parameter {quoted(key)} is not supported, nor is any upload")
        config = parameters.get("config")
        if not isinstance(config, str | None):
            raise InputError(f'parameter "config": expected text, got {type(config).__name__}')
        await self._control.load(name, config or None)

    async def unload(self, name: str) -> None:
        self._check_open()
        await self._control.unload(name)

    def count_refusal(self, outcome: Outcome) -> None:
        """Count an inference request that reaches no model."""
        self._metrics.refusals[outcome].inc()

    @asynccontextmanager
    async def request(self, name: str, version: str) -> AsyncIterator[ServedModel]:
        """The span of one inference request, in which an adapter decodes, runs and encodes it.

        However the block ends, the request is counted, and its model stays until then.
        """
        try:
            model = await self._find(name, version)
        except BaseException as error:
            self.count_refusal(outcome_of(error))
            raise
        with model.in_use():
            yield model

    def _check_open(self) -> None:
        if self._draining:
            raise ShuttingDownError("the daemon is shutting down; try another one")
        if not self._started:
            raise UnavailableModelError("the daemon is still loading its models; try again later")

    async def _find(self, name: str, version: str) -> ServedModel:
        self._check_open()
        if name not in self._catalog and not self._is_declared(name):
            if self._waiting_for_loads >= _MAX_WAITING_FOR_LOADS:
                raise QueueFullError("too many requests wait for models to load; try again later")
            self._waiting_for_loads += 1
            try:
                await self._control.demand(name)
            finally:
                self._waiting_for_loads -= 1
        return self._loaded(name, version)

    def _is_declared(self, name: str) -> bool:
        return self._holders is not None and self._holders.declares(name)

    def _loaded(self, name: str, version: str) -> ServedModel:
        if name not in self._catalog and self._is_declared(name):
            raise UnavailableModelError(
                f"model {quoted(name)} is not ready on any daemon that can be reached; "
                "try again later, or see `kubectl get npumodels`"
            )
        return self._catalog.find(name, version)
