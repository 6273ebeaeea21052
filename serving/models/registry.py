"""The model registry: the versions that are served now, and their replacement without downtime."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from npu.errors import DeviceFullError, HostMemoryError, quoted
from npu.runtime.device.clusters import first_working
from npu.sources.addresses import naming_source
from npu.sources.resolve import is_remote
from serving.core.declared import declared_interface
from serving.engines.ensembles.members import check_members
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.errors import UnknownModelError
from serving.models.compile_cache import CompiledFile
from serving.models.loader import LoadedVersion, Loader
from serving.models.served import ServedModel, SharedServices
from serving.repository.settling import retry_until_settled
from serving.repository.spec import ModelSpec, with_members
from serving.system.allocator import release_unloaded_memory
from serving.system.blocking import run_cancellable
from serving.telemetry.metrics import Metrics
from serving.workers.decoders import Decoders

_T = TypeVar("_T")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    spec: ModelSpec
    versions: dict[str, ServedModel]  # Oldest first.
    evictable: bool


class ModelRegistry:
    """Use it from one event loop. A load blocks no request, and a download no other load."""

    def __init__(self, loader: Loader, metrics: Metrics, limits: QueueLimits) -> None:
        self._loader = loader
        self._metrics = metrics
        memory, timeout_s = loader.memory, limits.timeout_s or None
        decoders = Decoders(
            memory, loader.workers.memory, metrics.decoding, limits.requests, timeout_s
        )
        scheduler = Scheduler(loader.npc_clusters)
        self._services = SharedServices(
            scheduler, metrics, limits, memory, self._make_room_to_run, decoders, self.find
        )
        self._entries: dict[str, _Entry] = {}
        self._loading = asyncio.Lock()
        self._applying: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._retiring: dict[asyncio.Task[None], ServedModel] = {}
        self._kept_loaded: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def has_healthy_npc_cluster(self) -> bool:
        return first_working(self._loader.npc_clusters) is not None

    def can_run(self, name: str) -> bool:
        """Whether some version has healthy NPC clusters: for every part, if it is split."""
        entry = self._entries.get(name)
        return entry is not None and any(each.can_run() for each in entry.versions.values())

    def problem(self, name: str) -> str | None:
        """Why an ensemble that is loaded cannot run with the models that are loaded beside it."""
        return next((x.ensemble.problem for x in self.served(name) if x.ensemble), None)

    def has_sequences(self, name: str) -> bool:
        """Whether some are active in this model, or in one of its members."""
        models = (x for each in with_members([name], self.spec) for x in self.served(each))
        return any(x.sequence_batcher and x.sequence_batcher.has_sequences for x in models)

    @contextmanager
    def keeping(self, names: Sequence[str]) -> Iterator[None]:
        """In the block, these models and their members are not evicted."""
        self._kept_loaded += names
        try:
            yield
        finally:
            for name in names:
                self._kept_loaded.remove(name)

    def served(self, name: str | None = None) -> list[ServedModel]:
        """Every version of one model, or of all. Other threads may call this too."""
        entries = (entry for key, entry in self._entries.copy().items() if name in (None, key))
        return [model for entry in entries for model in entry.versions.values()]

    def spec(self, name: str) -> ModelSpec | None:
        """What a model that is served was last loaded from."""
        entry = self._entries.get(name)
        return entry.spec if entry else None

    def find(self, name: str, version: str) -> ServedModel:
        """An empty version means the newest."""
        if (entry := self._entries.get(name)) is None:
            served = ", ".join(map(quoted, self._entries)) or "none"
            raise UnknownModelError(f"unknown model {quoted(name)}: the daemon serves {served}")
        if (model := entry.versions.get(version or next(reversed(entry.versions)))) is None:
            expected = " or ".join(map(quoted, entry.versions))
            raise UnknownModelError(
                f"model {quoted(name)}: expected version {expected}, got {quoted(version)}"
            )
        return model

    async def apply(
        self, spec: ModelSpec, evictable: bool = False, on_switch: Callable[[], None] = lambda: None
    ) -> None:
        """Load and warm up what is new, switch, and drain the old.

        If it fails or is cancelled before it calls `on_switch`, nothing changes.
        """
        replaced = []
        async with self._applying.setdefault(spec.name, asyncio.Lock()):
            old = self._entries.get(spec.name)
            if not old or old.spec != spec:
                for warning in spec.warnings:
                    _log.warning("model %s: %s", quoted(spec.name), warning)
                try:
                    replaced = await self._switch(spec, evictable)
                except Exception:
                    self._metrics.loads.labels("failed").inc()
                    raise
                self._metrics.loads.labels("ok").inc()
            on_switch()
        if replaced:
            await self._unload(replaced)

    async def remove(self, *names: str) -> None:
        """Answer the requests that the models have, and unload them."""
        models = [model for name in names for model in self.served(name)]
        for name in names:
            if self._entries.pop(name, None):
                _log.info("model %s: unloading", quoted(name))
        if models:
            self._check_ensembles()
            await self._unload(models)

    async def drain(self) -> None:
        """Start no more sequences, and wait until no model has one, or a request."""
        stateful = [each.sequence_batcher for each in self.served() if each.sequence_batcher]
        for each in stateful:
            each.start_no_more()
        for each in stateful:
            await each.until_all_have_ended()
        for model in self.served():
            await model.until_idle()
        if self._retiring:
            await asyncio.wait(self._retiring)

    def abort(self, error: Exception) -> None:
        """Fail every request that is queued or running, and every compilation."""
        for model in (*self.served(), *self._retiring.values()):
            model.abort(error)
        self._loader.workers.close()

    async def close(self) -> None:
        models, self._entries = self.served(), {}
        await self._retire(models)
        self._services.scheduler.close()
        self._services.decoders.close()

    async def _switch(self, spec: ModelSpec, evictable: bool) -> list[ServedModel]:
        """Returns the versions that it has replaced."""
        fresh: dict[int, LoadedVersion] = {}
        files: dict[int, CompiledFile] = {}
        try:
            # A version that was to be kept may be unloaded while the others load.
            while missing := sorted(spec.versions.keys() - fresh.keys() - self._kept(spec).keys()):
                async with spec.snapshot.unchanged():
                    for number in missing:
                        if spec.config.steps:
                            fresh[number] = self._load_ensemble(spec)
                        elif spec.config.backend:
                            fresh[number] = await self._load_backend(spec, number)
                        else:
                            files[number] = await self._compile(spec, number)
                async with self._loading:
                    for number in sorted(files.keys() - fresh.keys()):
                        with naming_source(spec.versions[number].location):
                            load, file = self._loader.load, files[number]
                            fresh[number] = await self._making_room(spec, load, file, spec)
            if spec.config.steps:  # Last, so that no member can change before the switch.
                self._check_members(spec)
        except BaseException:
            for loaded in fresh.values():
                loaded.close()
            for file in files.values():
                file.release()
            raise
        kept = self._kept(spec)
        versions = {
            str(n): kept.get(n) or ServedModel(spec, n, fresh[n], self._services)
            for n in sorted(spec.versions)
        }
        replaced = [each for each in self.served(spec.name) if each not in versions.values()]
        self._entries[spec.name] = _Entry(spec, versions, evictable)
        self._check_ensembles()
        _log.info("model %s: serving version %s", quoted(spec.name), ", ".join(versions))
        return replaced

    def _load_ensemble(self, spec: ModelSpec) -> LoadedVersion:
        with naming_source(f"ensemble {quoted(spec.name)}"):
            return LoadedVersion.of_ensemble(spec.config)

    def _check_members(self, spec: ModelSpec) -> None:
        with naming_source(f"ensemble {quoted(spec.name)}"):
            check_members(spec.name, spec.config, declared_interface(spec.config), self.find)

    def _check_ensembles(self) -> None:
        for model in self.served():
            if ensemble := model.ensemble:
                before = ensemble.problem
                ensemble.check()
                if ensemble.problem and ensemble.problem != before:
                    _log.warning("model %s is not ready: %s", quoted(model.name), ensemble.problem)

    def _kept(self, spec: ModelSpec) -> dict[int, ServedModel]:
        old = self._entries.get(spec.name)
        if not old or old.spec.config != spec.config:
            return {}
        same = (n for n, source in spec.versions.items() if old.spec.versions.get(n) == source)
        return {number: old.versions[str(number)] for number in same}

    async def _load_backend(self, spec: ModelSpec, number: int) -> LoadedVersion:
        source, load = spec.versions[number], self._loader.load_backend
        with naming_source(source.location or f"model {quoted(spec.name)}"):
            return await self._making_room(spec, load, source, spec, spec.config.backend)

    async def _compile(self, spec: ModelSpec, number: int) -> CompiledFile:
        source = spec.versions[number]
        compile_now = partial(self._making_room, spec, self._loader.compile, source, spec)

        async def compile_once_settled() -> CompiledFile:
            snapshot = await run_cancellable(self._loader.snapshot, source)
            await snapshot.settle(self._loader.settle_s)
            async with snapshot.unchanged():
                return await compile_now()

        # A repository's files have settled already, together with their configuration.
        if source.stamp or is_remote(source.location):
            return await compile_now()
        return await retry_until_settled(compile_once_settled)

    async def _making_room(
        self, spec: ModelSpec, stage: Callable[..., _T], *arguments: object
    ) -> _T:
        """Do a stage of a model's load, again and again while room can be made for it."""
        while True:
            try:
                return await run_cancellable(stage, *arguments)
            except (DeviceFullError, HostMemoryError):
                # Nothing is evicted for a model that is plainly too large.
                sizes = (status.size_bytes for _, status in spec.snapshot.entries if status)
                is_hopeless = sum(sizes) > self._loader.memory.limit_bytes
                if is_hopeless or not await self._make_room(spec.name):
                    raise

    async def _make_room_to_run(self, model: ServedModel) -> bool:
        """Not for a model that is being unloaded: two of those could deadlock on each other."""
        return model in self.served(model.name) and await self._make_room(model.name)

    async def _make_room(self, spared: str) -> bool:
        """Wait for an unload in progress, or else evict the least recently used model."""
        # An ensemble's request may be the one that asks, and would then wait for itself.
        if ending := [task for task, x in self._retiring.items() if not (x.holders or x.ensemble)]:
            await asyncio.wait(ending)
            return True
        if not (names := self._evictable(spared)):
            return False
        evicted = min(names, key=self._last_used_ns)
        # Its ensembles go too, so that the next request for one loads all that it needs.
        users = [
            x for x in self._entries if x != evicted and evicted in with_members([x], self.spec)
        ]
        await self.remove(*users, evicted)
        return True

    def _evictable(self, spared: str) -> list[str]:
        """Not what has sequences or an ensemble is using, nor an ensemble, which frees nothing."""
        models = self.served()
        busy = [x.name for x in models if x.ensemble and not x.is_idle]
        needed = with_members([spared, *busy, *self._kept_loaded], self.spec)
        needed |= {x.name for x in models if x.holders or x.ensemble or self.has_sequences(x.name)}
        return [name for name, x in self._entries.items() if x.evictable and name not in needed]

    def _last_used_ns(self, name: str) -> int:
        return max(model.last_used_ns for model in self.served(name))

    async def _unload(self, models: list[ServedModel]) -> None:
        # A later daemon cannot see this one's pins, so what is served must stay the most recent.
        for model in self.served():
            if model.pin:
                model.pin.touch()
        await self._retire(models)
        asyncio.get_running_loop().call_soon(release_unloaded_memory)

    async def _retire(self, models: list[ServedModel]) -> None:
        tasks = [asyncio.create_task(model.retire()) for model in models]
        for task, model in zip(tasks, models, strict=True):
            self._retiring[task] = model
            task.add_done_callback(self._retiring.pop)
        # Shielded, or a cancelled caller would leave the model on the card.
        await asyncio.shield(asyncio.gather(*tasks))
