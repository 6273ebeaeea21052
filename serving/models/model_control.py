"""Model control, in Triton's sense: which of the repository's models are wanted, and when."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial

from npu.errors import (
    HostMemoryError,
    InputError,
    ModelError,
    NpuError,
    StorageError,
    WorkerError,
    quoted,
)
from npu.sources.addresses import without_secrets
from serving.engines.ensembles.members import check_nesting
from serving.errors import (
    ForbiddenError,
    IncompleteModelError,
    UnavailableModelError,
    UnknownModelError,
)
from serving.models.reconciler import Goal, Reconciler
from serving.models.registry import ModelRegistry
from serving.models.shared_loads import SharedLoads
from serving.repository.folder import Repository
from serving.repository.settling import DEFAULT_SETTLE_S, PollHistory, Snapshot, retry_until_settled
from serving.repository.spec import ModelSpec, with_members
from serving.telemetry.redaction import for_clients

_WHOLE_REPOSITORY = ""  # No model has this name.
_LOAD_ERRORS = (HostMemoryError, ModelError, StorageError, WorkerError)


class ControlMode(StrEnum):
    NONE = auto()  # All at the start, and no change after.
    POLL = auto()  # Whatever the repository holds now.
    EXPLICIT = auto()  # What callers ask to load.
    ON_DEMAND = "on-demand"  # What requests name, for as long as DDR has room.


@dataclass(frozen=True)
class ControlSettings:
    """`fixed` models are from the command line. `preloaded` ones are from the repository."""

    fixed: Sequence[ModelSpec] = ()
    repository: Repository | None = None
    mode: ControlMode = ControlMode.NONE
    preloaded: Sequence[str] = ()
    poll_interval_s: float = 5.0
    settle_s: float = DEFAULT_SETTLE_S


@dataclass(frozen=True)
class IndexEntry:
    """A version that is served, or a model of the repository that has none."""

    name: str
    version: str
    ready: bool
    reason: str


class ModelControl:
    """Use it from one event loop."""

    def __init__(
        self, registry: ModelRegistry, reconciler: Reconciler, settings: ControlSettings
    ) -> None:
        self._registry, self._reconciler, self._settings = registry, reconciler, settings
        self.mode = settings.mode
        self._fixed = {spec.name for spec in settings.fixed}
        self._demanded = SharedLoads(self._try_to_load)
        self._has_started = False
        self._only_members: set[str] = set()  # Loaded for an ensemble, and not asked for.

    async def start(self) -> None:
        """Load every model that readiness needs, or raise."""
        in_repository = await self._names()
        sources: dict[str, str] = dict.fromkeys(in_repository, "the repository's model")
        for spec in self._settings.fixed:
            location = without_secrets(spec.versions[1].location)
            if spec.name in sources:
                raise ModelError(
                    f"{sources[spec.name]} and {location} would both be served as "
                    f"{quoted(spec.name)}; rename one"
                )
            sources[spec.name] = location
        for spec in self._settings.fixed:
            await self._reconcile(spec, evictable=False)
        for name in self._settings.preloaded:
            await self._load(name)
        if self.mode in (ControlMode.NONE, ControlMode.POLL):
            await self._load_all(in_repository)
        self._has_started = True

    async def own_names(self) -> set[str]:
        """The names of the models on the command line and in the repository."""
        return {*self._fixed, *await self._names()}

    async def poll_repository(self) -> None:
        """In poll mode, until it is cancelled."""
        history, reconciler = PollHistory(self._settings.settle_s), self._reconciler
        while self.mode is ControlMode.POLL:
            await asyncio.sleep(self._settings.poll_interval_s)
            try:
                names = [name for name in await self._names() if name not in self._fixed]
            except (NpuError, OSError) as error:
                reconciler.report(_WHOLE_REPOSITORY, str(error))
                continue
            gone = reconciler.reached.keys() - {*names, *self._fixed}
            history.keep_only({*names, *gone})
            # An absence must settle too: the folder may be being replaced or mounted again.
            for name in gone:
                if await history.has_settled(name, Snapshot()):
                    await reconciler.reconcile(name, None)
            for name in names:
                try:
                    snapshot = await self._snapshot(name)
                    if await history.has_settled(name, snapshot):
                        await self._apply(name, snapshot)
                except Exception as error:  # Nothing in one model's folder may end the polling.
                    reconciler.report(name, str(error))
            for name in reconciler.errors.keys() - names:
                reconciler.forget_failure(name)

    async def load(self, name: str, config_json: str | None = None) -> None:
        """A caller's request. `config_json` takes the place of the model's config.pbtxt."""
        self._check_may_change(name)
        self._reconciler.forget_failure(name)
        with self._redacting_errors():
            try:
                await self._load(name, config_json)
            except _LOAD_ERRORS as error:
                self._reconciler.report(name, str(error))
                raise

    async def unload(self, name: str, with_its_members: bool = False) -> None:
        """Members go only if they were loaded for an ensemble, and none needs them any more."""
        self._check_may_change(name)
        with self._redacting_errors():
            if name not in self._registry and name not in await self._names():
                raise UnknownModelError(f"the repository has no model {quoted(name)}")
        spec_of = self._registry.spec
        members = with_members([name], spec_of) & self._only_members if with_its_members else set()
        await self._reconciler.reconcile(name, None)
        others = {each.name for each in self._registry.served()} - members
        for member in sorted(members - with_members(others, spec_of)):
            await self._reconciler.reconcile(member, None)

    async def demand(self, name: str, may_load: bool) -> None:
        """A request names a model that is not loaded. In on-demand mode, load it."""
        if self.mode is ControlMode.ON_DEMAND and not may_load:
            raise ForbiddenError(
                f"model {quoted(name)} is not loaded, and only a control token may load it"
            )
        while self.mode is ControlMode.ON_DEMAND and name not in self._registry:
            with self._redacting_errors():
                try:
                    await self._demanded.load(name)
                except _LOAD_ERRORS as error:
                    self._reconciler.report(name, str(error))
                    # A lack of memory has statuses of its own, which say whether to retry.
                    is_memory = isinstance(error, HostMemoryError)
                    kind = type(error) if is_memory else UnavailableModelError
                    raise kind(f"model {quoted(name)}: {error}") from error

    async def finish_loads(self) -> None:
        """Wait until the requests that demanded a model have found it."""
        await self._demanded.until_unwanted()

    def abort_loads(self, error: Exception) -> None:
        self._demanded.abort(error)

    async def index(self) -> list[IndexEntry]:
        """Each served version, and each of the repository's models that has none."""
        rows = [(model.name, model.version) for model in self._registry.served()]
        with suppress(NpuError):
            rows += [(name, "") for name in await self._names() if name not in self._registry]
        return [
            IndexEntry(
                name,
                version,
                bool(version) and not self._registry.problem(name),
                self._reason(name),
            )
            for name, version in sorted(rows)
        ]

    def _reason(self, name: str) -> str:
        if error := self._reconciler.errors.get(name) or self._registry.problem(name):
            return self._for_clients(error)
        return "" if name in self._registry else "not loaded"

    @contextmanager
    def _redacting_errors(self) -> Iterator[None]:
        try:
            yield
        except NpuError as error:
            raise type(error)(self._for_clients(str(error))) from error

    def _for_clients(self, message: str) -> str:
        repository = self._settings.repository
        return for_clients(message, repository.root if repository else None)

    def _check_may_change(self, name: str) -> None:
        if self.mode is not ControlMode.EXPLICIT:
            raise ForbiddenError("model control is off; start with --model-control explicit")
        if name in self._fixed:
            raise InputError(f"model {quoted(name)} is from the command line, so it stays as it is")

    async def _names(self) -> list[str]:
        repository = self._settings.repository
        return await asyncio.to_thread(repository.names) if repository else []

    async def _load_all(self, names: Sequence[str]) -> None:
        """A model whose files are incomplete is left out, unless all are."""
        incomplete = {}
        for name in names:
            try:
                await self._load(name)
            except IncompleteModelError as error:
                incomplete[name] = str(error)
        if incomplete and not self._registry.served():
            raise ModelError("; ".join(incomplete.values()))
        for name, message in incomplete.items():
            self._reconciler.report(name, message)

    async def _load(self, name: str, config_json: str | None = None) -> None:
        """Waits for as long as the model's files are being written."""
        await retry_until_settled(partial(self._try_to_load, name, config_json))
        self._only_members.discard(name)

    async def _try_to_load(
        self, name: str, config_json: str | None = None, ensembles: Sequence[str] = ()
    ) -> None:
        """`ensembles` are those whose loads have led to this one."""
        snapshot = await self._snapshot(name, config_json)
        await snapshot.settle(self._settings.settle_s)
        await self._apply(name, snapshot, config_json, ensembles)

    def _repository_of(self, name: str) -> Repository:
        if self._settings.repository is None:
            raise UnknownModelError(f"there is no repository to load {quoted(name)} from")
        return self._settings.repository

    async def _snapshot(self, name: str, config_json: str | None = None) -> Snapshot:
        return await asyncio.to_thread(self._repository_of(name).snapshot, name, config_json)

    async def _apply(
        self,
        name: str,
        settled: Snapshot,
        config_json: str | None = None,
        ensembles: Sequence[str] = (),
    ) -> None:
        read = partial(self._repository_of(name).read, name, config_json, self._registry.spec(name))
        async with settled.unchanged():
            spec = await asyncio.to_thread(read)
        with self._registry.keeping(spec.config.members):
            for member in spec.config.members:
                await self._load_member(member, (*ensembles, name))
            evictable = self.mode is ControlMode.ON_DEMAND
            await self._reconcile(replace(spec, snapshot=settled), evictable)

    async def _load_member(self, name: str, ensembles: Sequence[str]) -> None:
        """One that is loaded stays as it is."""
        check_nesting(ensembles, name)
        if name in self._registry and not self._registry.problem(name):
            return
        try:
            is_new = name not in self._registry
            await self._try_to_load(name, None, ensembles)
        except (UnknownModelError, *_LOAD_ERRORS) as error:
            kind = ModelError if isinstance(error, UnknownModelError) else type(error)
            raise kind(f"ensemble {quoted(ensembles[-1])}: step {quoted(name)}: {error}") from error
        if is_new:
            self._only_members.add(name)

    async def _reconcile(self, spec: ModelSpec, evictable: bool) -> None:
        # A load call or an edit asks for what the source has now, so it must fail if that is down.
        spec = replace(spec, may_fall_back=evictable or not self._has_started)
        await self._reconciler.reconcile(spec.name, Goal(lambda: spec, evictable=evictable))
