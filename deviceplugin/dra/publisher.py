"""Keeps the node's ResourceSlices as they should be, whoever deletes or changes them.

The kubelet deletes them whenever it starts. Each round lists them afresh, since a cache can miss
a deletion, and then waits for a change here or in the API server.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Sequence

from daemonkit.backoff import Backoff
from daemonkit.k8s import NODES_PATH, Api, ApiError, Json
from deviceplugin.config import Config, DraSettings
from deviceplugin.dra import slices
from deviceplugin.dra.claims import PreparedClaims
from deviceplugin.dra.offers import Offer, Roles, all_offers, assign_roles, publishable
from deviceplugin.dra.slices import SLICES_PATH, Counters, Features, Pool
from deviceplugin.inventory.devices import Inventory
from deviceplugin.resources import Mode, driver_name

logger = logging.getLogger(__name__)

_RECHECK_FEATURES_S = 600  # They are also checked before every write.


class Publisher:
    """`features` is None until the API server has been asked. Set `changed` to start a round."""

    def __init__(
        self,
        config: Config,
        node: str,
        inventory: Inventory,
        claims: PreparedClaims,
        changed: asyncio.Event,
    ) -> None:
        self._node, self._inventory, self._claims, self._changed = node, inventory, claims, changed
        self._driver = driver_name(config.resource_prefix)
        self._settings = config.dra or DraSettings()
        self._evict_after_s = config.health.evict_after_seconds
        self._selector = {"fieldSelector": f"spec.nodeName={node},spec.driver={self._driver}"}
        self._features_due_s = 0.0
        self.features: Features | None = None

    async def run(self, api: Api, pause_s: float) -> None:
        """Run until cancelled. The slices stay, so that an upgrade does not disturb scheduling."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_health())
            backoff, last_failure = Backoff(pause_s, 30 * pause_s), None
            while True:
                self._changed.clear()
                try:
                    started_s = time.time()
                    version = await self._reconcile(api)
                    await self._wait_for_change(api, version, started_s, pause_s)
                except Exception as error:  # No response, however odd, may stop the plugin.
                    if str(error) != last_failure:
                        logger.warning("cannot publish the devices, and will try again: %s", error)
                    last_failure = str(error)
                    await asyncio.sleep(backoff.next_s())
                else:
                    backoff.reset()
                    last_failure = None

    async def _follow_health(self) -> None:
        async for _ in self._inventory.watch():
            self._changed.set()

    def _offers(self) -> tuple[list[Offer], Roles]:
        devices = [each for each in self._inventory.devices if each.mode is Mode.DRA]
        cards = sorted({each.card for each in devices})
        roles = assign_roles(cards, self._settings, self._claims.last_reserved)
        return all_offers(devices, self._inventory.outages, roles), roles

    def _evictions_s(self, offers: Iterable[Offer]) -> dict[str, float]:
        """The Unix time at which each dead device's holder is evicted."""
        return {
            each.device.id: each.dead_since_s + self._evict_after_s
            for each in offers
            if each.dead_since_s is not None and self._evict_after_s
        }

    def _wanted(self, features: Features) -> list[Json]:
        held = {device.id for claim in self._claims.by_uid.values() for device in claim.held}
        partitions = features.counters is not Counters.UNSUPPORTED
        offers = publishable(*self._offers(), held, partitions=partitions, taints=features.taints)
        due_s = {
            key: at_s for key, at_s in self._evictions_s(offers).items() if at_s <= time.time()
        }
        taints = {
            each.device.id: slices.taints_of(each, self._driver, due_s.get(each.device.id))
            for each in offers
        }
        return slices.slice_contents(offers, taints, features.counters)

    async def _reconcile(self, api: Api) -> str:
        """Returns the resourceVersion of the list."""
        pages = [page async for page in api.pages(SLICES_PATH, self._selector)]
        stored = [manifest for manifests, _ in pages for manifest in manifests]
        if (
            self.features is None
            or time.monotonic() > self._features_due_s
            or not _is_complete(stored)
            or _differences(stored, self._wanted(self.features)) != ([], [])
        ):
            node = await api.get(f"{NODES_PATH}/{self._node}")
            pool = Pool(self._driver, self._node, node["metadata"]["uid"])
            features = await self._check_features(api, pool)
            await _write(api, pool, stored, self._wanted(features))
        return pages[-1][1]

    async def _check_features(self, api: Api, pool: Pool) -> Features:
        features = await slices.supported_features(api, pool)
        if features != self.features:
            on_fault = "tainted" if features.taints else "withdrawn"
            logger.info("cards are %s; a faulty device is %s", features.counters, on_fault)
        self.features, self._features_due_s = features, time.monotonic() + _RECHECK_FEATURES_S
        return features

    async def _wait_for_change(
        self, api: Api, version: str, started_s: float, pause_s: float
    ) -> None:
        async def remote_change() -> None:
            async with api.watch(SLICES_PATH, self._selector, version) as events:
                async for event in events:
                    if event["type"] != "BOOKMARK":
                        break
            await asyncio.sleep(pause_s)  # A dispute with another writer must not be a flood.

        evictions_s = self._evictions_s(self._offers()[0]).values()
        next_s = min((each for each in evictions_s if each > started_s), default=math.inf)
        timeout_s = min(next_s - time.time(), _RECHECK_FEATURES_S)
        waits = [asyncio.ensure_future(each) for each in (remote_change(), self._changed.wait())]
        try:
            await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in waits:
                each.cancel()
            outcomes = await asyncio.gather(*waits, return_exceptions=True)
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]


def _is_complete(stored: Sequence[Json]) -> bool:
    """Whether the scheduler takes these slices for one whole pool."""
    pools = [manifest["spec"]["pool"] for manifest in stored]
    return all(pool == pools[0] and pool["resourceSliceCount"] == len(pools) for pool in pools)


def _differences(stored: Sequence[Json], wanted: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """The stored slices that are not wanted, and the wanted contents that are not stored."""
    stale, missing = [], list(wanted)
    for manifest in stored:
        if (content := slices.content_of(manifest)) in missing:
            missing.remove(content)
        else:
            stale.append(manifest)
    return stale, missing


async def _write(api: Api, pool: Pool, stored: Sequence[Json], wanted: Sequence[Json]) -> None:
    stale, missing = _differences(stored, wanted)
    generation = max((each["spec"]["pool"]["generation"] for each in stored), default=0)
    # Only a pool's highest generation counts, so raising it makes several writes look like one.
    if not (_is_complete(stored) and len(stale) == len(missing) <= 1):
        stale, missing, generation = list(stored), list(wanted), generation + 1
    for content in missing:
        manifest = pool.manifest(content, generation, len(wanted))
        if stale:
            old = stale.pop(0)["metadata"]
            manifest["metadata"] = old | {
                "ownerReferences": manifest["metadata"]["ownerReferences"]
            }
            written = await api.replace(f"{SLICES_PATH}/{old['name']}", manifest)
        else:
            written = await api.create(SLICES_PATH, manifest)
        if slices.content_of(written) != content:
            await _delete(api, written)
            raise ApiError("the API server dropped fields of a slice that it kept in a dry run")
    for manifest in stale:
        await _delete(api, manifest)


async def _delete(api: Api, manifest: Json) -> None:
    metadata = manifest["metadata"]
    await api.delete(f"{SLICES_PATH}/{metadata['name']}", metadata["uid"])
