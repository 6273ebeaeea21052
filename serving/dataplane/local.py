"""This daemon's own readiness and models: what answers a call that is not forwarded."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version as release_of

from npu.errors import quoted
from npu.sources.addresses import split_revision
from serving.errors import (
    QueueFullError,
    ShuttingDownError,
    UnavailableModelError,
    UnknownModelError,
)
from serving.models.model_control import ControlMode, IndexEntry, ModelControl
from serving.models.registry import ModelRegistry
from serving.models.served import ServedModel
from serving.peers.forwarder import PeerDirectory
from serving.repository.spec import ModelSpec

_DISTRIBUTION = "stream-npu"
_HUB = "hf://"
# Each holds its whole request in memory while its model loads.
_MAX_WAITING_FOR_LOADS = 256
# The end of a drain is left for telling callers, and for closing their connections.
_CLOSING_S = 1


class LocalServer:
    """Use it from one event loop. Until it `may_turn_ready`, it answers only what reaches it."""

    def __init__(
        self,
        registry: ModelRegistry,
        control: ModelControl,
        peers: PeerDirectory | None = None,
        may_turn_ready: Callable[[], bool] = lambda: True,
    ) -> None:
        self._may_turn_ready = may_turn_ready
        self._registry, self._control, self._peers = registry, control, peers
        self.name, self.release = _DISTRIBUTION, release_of(_DISTRIBUTION)
        self.started_s = time.time()
        self.has_model_control = control.mode is ControlMode.EXPLICIT
        self._started = self.stopping = self._draining = False
        self._waiting_for_loads = 0
        self._ends_at_s = math.inf

    async def start(self) -> None:
        """Load the models that readiness needs. Later loads leave readiness alone."""
        await self._control.start()
        self._started = True

    def turn_unready(self, time_left_s: float) -> None:
        """Send traffic elsewhere, but answer what still comes. The daemon ends in `time_left_s`."""
        self.stopping, self._ends_at_s = True, time.monotonic() + time_left_s

    @property
    def time_left_s(self) -> float:
        """Until the daemon must have ended. Infinite unless it has been told to stop."""
        return max(self._ends_at_s - time.monotonic(), 0)

    async def drain(self) -> None:
        """Refuse new requests. Let accepted ones, and sequences, end if they can in time."""
        self.stopping = self._draining = True
        wait_s = self.time_left_s - _CLOSING_S
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s if math.isfinite(wait_s) else None):
                await self._control.finish_loads()
                await self._registry.drain()
        self._control.abort_loads(ShuttingDownError())
        self._registry.abort(ShuttingDownError())

    @property
    def ready(self) -> bool:
        return self._is_serving and self._may_turn_ready()

    @property
    def _is_serving(self) -> bool:
        return self._started and not self.stopping and self._registry.has_healthy_npc_cluster()

    def can_run(self, name: str) -> bool:
        return self._is_open_for(name) and self._registry.can_run(name)

    def has_model(self, name: str) -> bool:
        return name in self._registry

    def _is_open_for(self, name: str) -> bool:
        """A drain lets sequences go on to their ends. Their models refuse to start others."""
        return not self._draining or self._registry.has_sequences(name)

    def awaits_peer(self, name: str) -> bool:
        """Whether a request has anything to wait for, if no peer serves its model now."""
        # This daemon's successor cannot start until the requests that it holds have ended.
        return not (self.can_run(name) or (self._draining and name in self._registry))

    def served(self, name: str = "", version: str = "") -> list[ServedModel]:
        """One version, every version of a model or, with no name, all. It loads nothing."""
        found = [self.loaded(name, version)] if name else []
        return found if name and version else self._registry.served(name or None)

    def spec(self, name: str) -> ModelSpec:
        """Of a model that is loaded."""
        spec = self._registry.spec(name)
        assert spec is not None
        return spec

    async def callable_models(self) -> list[str]:
        """Those that are loaded, that a peer serves, or that a request would load."""
        self.check_open()  # Scripts poll the list, and take its first answer for readiness.
        names = set(self._sources())
        if self._control.mode is ControlMode.ON_DEMAND:
            names.update(each.name for each in await self._control.index())
        return sorted(names)

    def served_name(self, name: str) -> str:
        """`owner/repo` stands for the model from that Hub repository, or for its namesake."""
        if "/" not in name:
            return name
        found = [k for k, x in self._sources().items() if split_revision(x)[0] == _HUB + name]
        if (namesake := name.partition("/")[2]) in found:
            return namesake
        return found[0] if len(found) == 1 else name

    def _sources(self) -> dict[str, str]:
        sources = {**self._peers.sources()} if self._peers else {}
        for model in self._registry.served():
            sources[model.name] = self.spec(model.name).versions[int(model.version)].location
        return sources

    def model_ready(self, name: str, version: str) -> bool:
        try:
            served = self._registry.find(name, version)
        except UnknownModelError:
            return False
        return self._is_serving and served.can_run()

    async def index(self, ready_only: bool) -> list[IndexEntry]:
        return [each for each in await self._control.index() if each.ready or not ready_only]

    def check_open(self, model: str = "") -> None:
        if not self._is_open_for(model):
            raise ShuttingDownError
        if not self._started:
            raise UnavailableModelError("the daemon is still loading its models; try again later")

    async def find_or_load(self, name: str, version: str, may_load: bool) -> ServedModel:
        """In on-demand mode, it waits for the model to load."""
        self.check_open(name)
        if name not in self._registry and not self._is_declared(name):
            if self._waiting_for_loads >= _MAX_WAITING_FOR_LOADS:
                raise QueueFullError("too many requests wait for models to load; try again later")
            self._waiting_for_loads += 1
            try:
                await self._control.demand(name, may_load)
            finally:
                self._waiting_for_loads -= 1
        return self.loaded(name, version)

    def _is_declared(self, name: str) -> bool:
        return self._peers is not None and self._peers.declares(name)

    def loaded(self, name: str, version: str) -> ServedModel:
        if name not in self._registry and self._is_declared(name):
            raise UnavailableModelError(
                f"model {quoted(name)} is not ready on any daemon that can be reached; "
                "try again later, or see `kubectl get npumodels`"
            )
        return self._registry.find(name, version)
