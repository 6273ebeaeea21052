"""Peer discovery: finds the daemons that serve a model, by short lists of their reports."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    looked_up_s: float = -math.inf
    lookup: asyncio.Task[None] | None = None


class ReportDirectory:
    """Caches which peers serve each NPUModel. Use it from one event loop."""

    def __init__(
        self,
        api: Api,
        settings: AgentSettings,
        declares: Callable[[str], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._api, self._settings, self.declares = api, settings, declares
        self._clock, self._renewed_s = clock, clock()
        self._entries: dict[str, _Entry] = {}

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

    async def has_successor(self, model: NpuModel) -> bool:
        """Whether a peer on a node that the model selects is known to serve it."""
        try:
            return bool(await self._list(generation_selector(model.name, model.generation)))
        except ApiError:
            return False

    def note_change(self) -> None:
        """The NPUModels have changed, so a model that had no peer may soon have one."""
        self._entries = {name: each for name, each in self._entries.items() if self.declares(name)}
        for entry in self._entries.values():
            entry.served_s = self._clock()

    async def close(self) -> None:
        lookups = [entry.lookup for entry in self._entries.values() if entry.lookup]
        for lookup in lookups:
            lookup.cancel()
        await asyncio.gather(*lookups, return_exceptions=True)

    def _start_lookup(self, model: str) -> None:
        entry = self._entries[model]
        entry.lookup = entry.lookup or asyncio.create_task(self._look_up(model, entry))

    async def _look_up(self, model: str, entry: _Entry) -> None:
        try:
            peers = await self._list(in_some_shard(serving_selector(model)))
            if len(peers) < _PEERS_WANTED:
                peers += await self._list(serving_selector(model))
            if peers or entry.peers:
                entry.served_s = self._clock()
            entry.peers = tuple(dict.fromkeys(peers))
        except ApiError as error:
            _log.warning("cannot look up peers: %s", error)
        finally:
            entry.looked_up_s, entry.lookup = self._clock(), None

    async def _list(self, selector: str) -> list[Peer]:
        query = {
            "labelSelector": selector,
            "fieldSelector": f"metadata.name!={self._settings.pod}",
            "limit": _PEERS_WANTED,
        }
        peers: list[Peer] = []
        path = reports_path(self._settings.namespace)
        async with aclosing(self._api.pages(path, query)) as pages:
            async for manifests, _ in pages:
                peers += _peers_in(manifests)
                if len(peers) >= _PEERS_WANTED:
                    break
        return peers


def _peers_in(manifests: Iterable[Json]) -> Iterator[Peer]:
    for manifest in manifests:
        with suppress(KeyError, ValidationError):  # The controller logs a malformed report.
            report = Report.read(manifest)
            yield Peer(report.host, report.grpc_port, report.http_port)
