"""Finds the other daemons that hold a model, by short lists of their reports."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec import ValidationError

from daemonkit.k8s import Api, ApiError, Json
from serving.k8s.agent.membership import Membership
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import Report, holding, in_some_shard, keeping, reports_path
from serving.peers.holders import Holder

_log = logging.getLogger(__name__)

_FEW = 4
# Each list makes the server scan every report, so a daemon's rate must not grow with its models.
_RENEWAL_INTERVAL_S = 30
# A model that has no holder is looked for less often the longer that lasts.
_MIN_RETRY_S, _MAX_RETRY_S, _RETRY_SHARE = 1, 30, 0.1
# A request waits no longer for the API server.
_PATIENCE_S = 2


@dataclass
class _Entry:
    held_s: float  # When it was first wanted, or last seen to have a holder.
    holders: Sequence[Holder] = ()
    asked_s: float = -math.inf
    lookup: asyncio.Task[None] | None = None


class Directory:
    """The `Holders` of a daemon in Kubernetes. Use it from one event loop."""

    def __init__(
        self,
        api: Api,
        membership: Membership,
        declares: Callable[[str], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._api, self._membership, self._declares = api, membership, declares
        self._clock, self._renewed_s = clock, clock()
        self._entries: dict[str, _Entry] = {}

    def declares(self, model: str) -> bool:
        return self._declares(model)

    async def find(self, model: str, refresh: bool = False) -> Sequence[Holder]:
        if not self.declares(model):
            return ()
        now_s = self._clock()
        entry = self._entries.setdefault(model, _Entry(now_s))
        if refresh or not entry.holders:
            vacant_s = 0 if entry.holders else now_s - entry.held_s
            retry_s = min(max(_RETRY_SHARE * vacant_s, _MIN_RETRY_S), _MAX_RETRY_S)
            if now_s - entry.asked_s > retry_s:
                self._ask(model)
            if entry.lookup:
                await asyncio.wait([entry.lookup], timeout=_PATIENCE_S)
        elif now_s - self._renewed_s > _RENEWAL_INTERVAL_S:
            self._renewed_s = now_s
            self._ask(min(self._entries, key=lambda name: self._entries[name].asked_s))
        return entry.holders

    async def has_keeper(self, model: NpuModel) -> bool:
        """Whether a daemon that the model is meant for is known to answer for it."""
        try:
            return bool(await self._list(keeping(model.name, model.generation)))
        except ApiError:
            return False

    def note_change(self) -> None:
        """What is declared has changed, which may give a holder to a model that had none."""
        self._entries = {name: each for name, each in self._entries.items() if self.declares(name)}
        for entry in self._entries.values():
            entry.held_s = self._clock()

    async def close(self) -> None:
        lookups = [entry.lookup for entry in self._entries.values() if entry.lookup]
        for lookup in lookups:
            lookup.cancel()
        await asyncio.gather(*lookups, return_exceptions=True)

    def _ask(self, model: str) -> None:
        entry = self._entries[model]
        entry.lookup = entry.lookup or asyncio.create_task(self._look_up(model, entry))

    async def _look_up(self, model: str, entry: _Entry) -> None:
        try:
            holders = await self._list(in_some_shard(holding(model)))
            if len(holders) < _FEW:
                holders += await self._list(holding(model))
            if holders or entry.holders:
                entry.held_s = self._clock()
            entry.holders = tuple(dict.fromkeys(holders))
        except ApiError as error:
            _log.warning("cannot look for other daemons: %s", error)
        finally:
            entry.asked_s, entry.lookup = self._clock(), None

    async def _list(self, selector: str) -> list[Holder]:
        query = {
            "labelSelector": selector,
            "fieldSelector": f"metadata.name!={self._membership.pod}",
            "limit": _FEW,
        }
        holders: list[Holder] = []
        path = reports_path(self._membership.namespace)
        async with aclosing(self._api.pages(path, query)) as pages:
            async for manifests, _ in pages:
                holders += _holders_in(manifests)
                if len(holders) >= _FEW:
                    break
        return holders


def _holders_in(manifests: Iterable[Json]) -> Iterator[Holder]:
    for manifest in manifests:
        with suppress(KeyError, ValidationError):  # The controller logs a malformed report.
            report = Report.read(manifest)
            yield Holder(report.host, report.grpc_port, report.http_port)
