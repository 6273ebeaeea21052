"""Decides which of a repository's models the catalog serves."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial
from typing import Any

from npu.errors import (
    CardFaultError,
    DeviceFullError,
    InputError,
    ModelError,
    NpuError,
    StorageError,
    quoted,
)
from npu.sources.access import without_secrets
from serving.errors import (
    ForbiddenError,
    IncompleteModelError,
    UnavailableModelError,
    UnknownModelError,
    UnsettledError,
)
from serving.models.registry import Catalog
from serving.repository.folder import Repository
from serving.repository.settling import DEFAULT_SETTLE_S, PollHistory, Snapshot, retry_until_settled
from serving.repository.spec import ModelSpec
from serving.telemetry.redaction import for_clients

_log = logging.getLogger(__name__)

# These are no fault of the model, which may load next time.
_PASSING_ERRORS = (CardFaultError, DeviceFullError, StorageError, UnsettledError)


class Mode(StrEnum):
    NONE = auto()  # All at the start, and no change after.
    POLL = auto()  # Whatever the repository holds now.
    EXPLICIT = auto()  # What callers ask to load.
    ON_DEMAND = "on-demand"  # What requests name, for as long as DDR has room.


@dataclass(frozen=True)
class Plan:
    """`fixed` models are from outside the repository, and stay. `preloaded` ones are from it."""

    fixed: Sequence[ModelSpec] = ()
    repository: Repository | None = None
    mode: Mode = Mode.NONE
    preloaded: Sequence[str] = ()
    poll_interval_s: float = 5.0
    settle_s: float = DEFAULT_SETTLE_S


class Control:
    """Use it from one event loop."""

    def __init__(self, catalog: Catalog, plan: Plan) -> None:
        self._catalog, self._plan = catalog, plan
        self._fixed = {spec.name for spec in plan.fixed}
        self._problems: dict[str, str] = {}
        self._refused: dict[str, tuple[ModelSpec, NpuError]] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}

    @property
    def mode(self) -> Mode:
        return self._plan.mode

    async def start(self) -> None:
        """Load every model that readiness needs, or raise."""
        in_repository = await self._names()
        sources: dict[str, str] = dict.fromkeys(in_repository, "the repository's model")
        for spec in self._plan.fixed:
            location = without_secrets(spec.versions[1].location)
            if spec.name in sources:
                raise ModelError(
                    f"{sources[spec.name]} and {location} would both be served as "
                    f"{quoted(spec.name)}; rename one"
                )
            sources[spec.name] = location
        for spec in self._plan.fixed:
            await self._catalog.apply(spec)
        for name in self._plan.preloaded:
            await self._load(name)
        if self._plan.repository and self.mode in (Mode.NONE, Mode.POLL):
            await self._load_all(in_repository)

    async def own_names(self) -> set[str]:
        """Those of the models on the command line and in the repository."""
        return {*self._fixed, *await self._names()}

    async def follow_repository(self) -> None:
        """In poll mode, for as long as it runs. A model that breaks goes on serving as it was."""
        history = PollHistory(self._plan.settle_s)
        while self.mode is Mode.POLL:
            await asyncio.sleep(self._plan.poll_interval_s)
            try:
                names = [name for name in await self._names() if name not in self._fixed]
            except (NpuError, OSError) as error:
                self._report("", error)
                continue
            gone = {model.name for model in self._catalog.served()} - {*names, *self._fixed}
            history.keep_only({*names, *gone})
            # An absence must settle too: the folder may be being replaced or mounted again.
            for name in gone:
                if await history.has_settled(name, Snapshot()):
                    await self._catalog.remove(name)
            for name in names:
                try:
                    snapshot = await self._snapshot(name)
                    if await history.has_settled(name, snapshot):
                        await self._apply(name, snapshot)
                except Exception as error:  # Nothing in one model's folder may end the polling.
                    self._report(name, error)
            for name in self._problems.keys() - names:
                del self._problems[name]
                self._refused.pop(name, None)

    async def load(self, name: str, config_json: str | None) -> None:
        self._check_may_change(name)
        self._refused.pop(name, None)
        with self._redacting_errors():
            try:
                await self._load(name, config_json)
            except (ModelError, StorageError) as error:
                _log.error("%s", error)
                raise

    async def unload(self, name: str) -> None:
        self._check_may_change(name)
        with self._redacting_errors():
            if name not in self._catalog and name not in await self._names():
                raise UnknownModelError(f"the repository has no model {quoted(name)}")
        await self._catalog.remove(name)

    async def demand(self, name: str) -> None:
        """A request names a model that is not loaded. Load it, if that is the mode."""
        while self.mode is Mode.ON_DEMAND and name not in self._catalog:
            if name not in self._loading:
                self._loading[name] = asyncio.create_task(self._try_to_load(name))
                self._loading[name].add_done_callback(lambda _: self._loading.pop(name))
            with self._redacting_errors():
                try:
                    await asyncio.shield(self._loading[name])
                except (ModelError, StorageError) as error:
                    self._report(name, error)
                    raise UnavailableModelError(f"model {quoted(name)}: {error}") from error

    async def finish_loads(self) -> None:
        """Wait until the requests that demanded a model have found it."""
        await asyncio.gather(*self._loading.values(), return_exceptions=True)
        await asyncio.sleep(0)

    async def index(self) -> list[dict[str, Any]]:
        """Each served version, and each of the repository's models that has none."""
        served = self._catalog.served()
        entries = [(model.name, model.version, "READY") for model in served]
        with suppress(NpuError):
            entries += [
                (n, "", "UNAVAILABLE") for n in await self._names() if n not in self._catalog
            ]
        return [
            {"name": name, "version": version, "state": state, "reason": self._reason(name)}
            for name, version, state in sorted(entries)
        ]

    def _reason(self, name: str) -> str:
        if name in self._problems:
            return self._for_clients(self._problems[name])
        return "" if name in self._catalog else "not loaded"

    @contextmanager
    def _redacting_errors(self) -> Iterator[None]:
        try:
            yield
        except NpuError as error:
            raise type(error)(self._for_clients(str(error))) from error

    def _for_clients(self, message: str) -> str:
        repository = self._plan.repository
        return for_clients(message, repository.root if repository else None)

    def _check_may_change(self, name: str) -> None:
        if self.mode is not Mode.EXPLICIT:
            raise ForbiddenError("model control is off; start with --model-control explicit")
        if name in self._fixed:
            raise InputError(f"model {quoted(name)} is from the command line, so it stays as it is")

    async def _names(self) -> list[str]:
        repository = self._plan.repository
        return await asyncio.to_thread(repository.names) if repository else []

    async def _load_all(self, names: Sequence[str]) -> None:
        """A model whose files are not whole is left out, unless all are."""
        incomplete = {}
        for name in names:
            try:
                await self._load(name)
            except IncompleteModelError as error:
                incomplete[name] = error
        if incomplete and not self._catalog.served():
            raise ModelError("; ".join(map(str, incomplete.values())))
        for name, problem in incomplete.items():
            self._report(name, problem)

    async def _load(self, name: str, config_json: str | None = None) -> None:
        """Waits for as long as the model's files are being written."""
        await retry_until_settled(partial(self._try_to_load, name, config_json))

    async def _try_to_load(self, name: str, config_json: str | None = None) -> None:
        snapshot = await self._snapshot(name, config_json)
        await snapshot.settle(self._plan.settle_s)
        await self._apply(name, snapshot, config_json)

    def _repository_of(self, name: str) -> Repository:
        if self._plan.repository is None:
            raise UnknownModelError(f"there is no repository to load {quoted(name)} from")
        return self._plan.repository

    async def _snapshot(self, name: str, config_json: str | None = None) -> Snapshot:
        return await asyncio.to_thread(self._repository_of(name).snapshot, name, config_json)

    async def _apply(self, name: str, settled: Snapshot, config_json: str | None = None) -> None:
        """A spec that the compiler has refused is not tried again until it changes."""
        spec = None
        try:
            async with settled.unchanged():
                read = await asyncio.to_thread(self._repository_of(name).read, name, config_json)
            spec = replace(read, snapshot=settled)
            if (refused := self._refused.get(name)) and refused[0] == spec:
                raise refused[1].with_traceback(None)
            await self._catalog.apply(spec, evictable=self.mode is Mode.ON_DEMAND)
        except UnknownModelError:
            raise
        except NpuError as error:
            # A remote source may change unseen.
            local = spec and all(source.stamp for source in spec.versions.values())
            if spec and local and not isinstance(error, _PASSING_ERRORS):
                self._refused[name] = (spec, error)
            if self.mode is Mode.EXPLICIT:
                self._problems[name] = str(error)
            raise
        self._problems.pop(name, None)
        self._refused.pop(name, None)

    def _report(self, name: str, error: Exception) -> None:
        if self._problems.get(name) != str(error):
            self._problems[name] = str(error)
            _log.error("%s", error)
