"""Peer discovery: finds the daemons that serve a model, by short lists of their reports."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec import ValidationError

from daemonkit.k8s import Api, ApiError, Json
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import (
    Report,
    generation_selector,
    in_some_shard,
    own_model_selector,
    reports_path,
    serving_selector,
)
from serving.peers.links import Peer

_log = logging.getLogger(__name__)

_PEERS_WANTED = 4
# Each list makes the server scan every report, so a daemon's rate must not grow with its models.
_RENEWAL_INTERVAL_S = 30
# A model that no peer serves is looked up less often the longer that lasts.
_MIN_RETRY_S, _MAX_RETRY_S, _RETRY_FRACTION = 1, 30, 0.1
# The longest that a request waits for the API server.
_LOOKUP_TIMEOUT_S = 2


@dataclass
class _Entry:
    served_s: float  # When it was first wanted, or last seen on a peer.
    peers: Sequence[Peer] = ()
    had_peer: bool = False
    looked_up_s: float = -math.inf
    lookup: asyncio.Task[None] | None = None


class ReportDirectory:
    """Caches which peers serve each model. Use it from one event loop.

    `declared` gives the NPUModel of a name, and `all_declared` every one. `own_models` are on every
    daemon's command line.
    """

    def __init__(
        self,
        api: Api,
        settings: AgentSettings,
        declared: Callable[[str], NpuModel | None],
        own_models: Collection[str] = (),
        clock: Callable[[], float] = time.monotonic,
        all_declared: Callable[[], Iterable[NpuModel]] = tuple,
    ) -> None:
        self._api, self._settings, self._declared = api, settings, declared
        self._own_models, self._all_declared = own_models, all_declared
        self._clock, self._renewed_s = clock, clock()
        self._entries: dict[str, _Entry] = {}
        self._checks: dict[Peer, asyncio.Task[bool]] = {}

    def declares(self, model: str) -> bool:
        return model in self._own_models or self._declared(model) is not None

    def expects(self, model: str) -> bool:
        declared, entry = self._declared(model), self._entries.get(model)
        if not declared or declared.unplaced or declared.has_failed or model in self._own_models:
            return False
        return declared.was_served or (entry is not None and entry.had_peer)

    def sources(self) -> dict[str, str]:
        expected = (each for each in self._all_declared() if self.expects(each.name))
        return {each.name: str(each.spec.get("source", "")) for each in expected}

    async def find(self, model: str, refresh: bool = False) -> Sequence[Peer]:
        if not self.declares(model):
            return ()
        now_s = self._clock()
        entry = self._entries.setdefault(model, _Entry(now_s))
        if refresh or not entry.peers:
            unserved_s = 0 if entry.peers else now_s - entry.served_s
            retry_s = min(max(_RETRY_FRACTION * unserved_s, _MIN_RETRY_S), _MAX_RETRY_S)
            if now_s - entry.looked_up_s > retry_s:
                self._start_lookup(model)
            if entry.lookup:
                await asyncio.wait([entry.lookup], timeout=_LOOKUP_TIMEOUT_S)
        elif now_s - self._renewed_s > _RENEWAL_INTERVAL_S:
            self._renewed_s = now_s
            self._start_lookup(min(self._entries, key=lambda name: self._entries[name].looked_up_s))
        return entry.peers

    async def is_gone(self, peer: Peer) -> bool:
        if not (check := self._checks.get(peer)):
            check = self._checks[peer] = asyncio.create_task(self._lacks_report(peer))
            check.add_done_callback(lambda _: self._checks.pop(peer))
        return await asyncio.shield(check)

    async def has_successor(self, model: NpuModel) -> bool:
        """Whether a peer on a node that the model selects is known to serve it."""
        try:
            return bool(await self._list(generation_selector(model.name, model.generation)))
        except ApiError:
            return False

    async def is_served(self, model: NpuModel) -> bool:
        """Whether a peer reports that it serves some generation. Raises ApiError."""
        reports = await self._list(serving_selector(model.name))
        return any(each.serves(model) for each in reports.values())

    def note_change(self) -> None:
        """The NPUModels have changed, so a model that had no peer may soon have one."""
        self._entries = {name: each for name, each in self._entries.items() if self.declares(name)}
        for entry in self._entries.values():
            entry.served_s = self._clock()

    async def close(self) -> None:
        lookups = [*(x.lookup for x in self._entries.values() if x.lookup), *self._checks.values()]
        for lookup in lookups:
            lookup.cancel()
        await asyncio.gather(*lookups, return_exceptions=True)

    def _start_lookup(self, model: str) -> None:
        entry = self._entries[model]
        entry.lookup = entry.lookup or asyncio.create_task(self._look_up(model, entry))

    async def _look_up(self, model: str, entry: _Entry) -> None:
        is_own = model in self._own_models
        selector = own_model_selector(model) if is_own else serving_selector(model)
        try:
            reports = await self._list(in_some_shard(selector))
            if len(reports) < _PEERS_WANTED:
                reports |= await self._list(selector)
            if reports or entry.peers:
                entry.served_s, entry.had_peer = self._clock(), True
            entry.peers = tuple(reports)
        except ApiError as error:
            _log.warning("cannot look up peers: %s", error)
        finally:
            entry.looked_up_s, entry.lookup = self._clock(), None

    async def _lacks_report(self, peer: Peer) -> bool:
        """A report goes with its pod. Asking for one by name makes the server scan no others."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                return peer not in await self._read({"fieldSelector": f"metadata.name={peer.pod}"})
        return False

    async def _list(self, selector: str) -> dict[Peer, Report]:
        others = f"metadata.name!={self._settings.pod}"
        query = {"labelSelector": selector, "fieldSelector": others, "limit": _PEERS_WANTED}
        return await self._read(query)

    async def _read(self, query: Json) -> dict[Peer, Report]:
        reports: dict[Peer, Report] = {}
        path = reports_path(self._settings.namespace)
        async with aclosing(self._api.pages(path, query)) as pages:
            async for manifests, _ in pages:
                reports.update(_reports_in(manifests))
                if len(reports) >= _PEERS_WANTED:
                    break
        return reports


def _reports_in(manifests: Iterable[Json]) -> Iterator[tuple[Peer, Report]]:
    for manifest in manifests:
        with suppress(KeyError, ValidationError):  # The controller logs a malformed report.
            report, pod = Report.read(manifest), manifest["metadata"]["name"]
            yield Peer(report.host, report.grpc_port, report.http_port, pod), report
