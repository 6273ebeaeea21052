"""The whole DRA driver, wired together, with its housekeeping and its shutdown."""

import asyncio
import logging
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from daemonkit.k8s import Api, ApiError, connected
from deviceplugin.config import Config, DraSettings
from deviceplugin.dra.allocations import Allocations
from deviceplugin.dra.cdi import CdiFiles
from deviceplugin.dra.claims import Claim, PreparedClaims
from deviceplugin.dra.publisher import Publisher
from deviceplugin.dra.server import serve
from deviceplugin.dra.service import DriverService
from deviceplugin.inventory.devices import Inventory
from deviceplugin.resources import driver_name
from npu.errors import NpuError
from npu.hardware.state.node import HOLDERS_FOLDER, cluster_folder
from npu.hardware.state.slots import read_slots

logger = logging.getLogger(__name__)

_POLLS_PER_CDI_CHECK = 2
_POLLS_PER_SWEEP = 120
# An uninstall removes the plugin's account and role along with its DaemonSet.
_UNINSTALLED = {HTTPStatus.NOT_FOUND, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}


class Driver:
    def __init__(
        self, config: Config, node: str, inventory: Inventory, registry_dir: Path, cdi_dir: Path
    ) -> None:
        self._name, self._node = driver_name(config.resource_prefix), node
        self._settings = config.dra or DraSettings()
        self._inventory, self._registry_dir = inventory, registry_dir
        self._cdi = CdiFiles(cdi_dir, self._name)
        changed = asyncio.Event()
        self._claims = PreparedClaims(inventory, self._cdi, changed.set)
        self._publisher = Publisher(config, node, inventory, self._claims, changed)

    def taints_devices(self) -> bool:
        """Whether Kubernetes itself evicts the holder of a dead device.

        Until that is known it is assumed, or the plugin might evict a pod that tolerates the taint.
        """
        features = self._publisher.features
        return features is None or features.taints

    async def run(self, poll_s: float) -> None:
        """Run until cancelled. Prepared claims stay, so that their pods go on computing."""
        async with connected() as api:
            allocations = Allocations(api, self._name, self._node)
            service = DriverService(
                self._name, self._node, self._inventory, allocations, self._claims, self._cdi
            )
            server = asyncio.create_task(serve(service.handlers(), self._registry_dir, poll_s))

            async def outlast_cancellation() -> None:
                await asyncio.shield(server)

            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(outlast_cancellation())
                    tasks.create_task(self._publisher.run(api, poll_s))
                    tasks.create_task(self._keep_cdi_files(poll_s * _POLLS_PER_CDI_CHECK))
                    tasks.create_task(self._sweep(allocations, poll_s * _POLLS_PER_SWEEP))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            except asyncio.CancelledError:
                await self._finish_uninstall(api, poll_s)
                raise
            finally:
                server.cancel()
                await asyncio.gather(server, return_exceptions=True)

    async def _keep_cdi_files(self, interval_s: float) -> None:
        last_failure = None
        while True:
            with suppress(OSError):
                # A container's mount stays on the deleted folder. Its restart mounts a new one.
                if self._cdi.folder.stat().st_nlink == 0:
                    raise NpuError(f"{self._cdi.folder} was deleted on the host; start again")
            try:
                await self._claims.restore_cdi_files()
                last_failure = None
            except NpuError as error:
                if str(error) != last_failure:
                    logger.error("a container with a claim cannot restart: %s", error)
                last_failure = str(error)
            await asyncio.sleep(interval_s)

    async def _sweep(self, allocations: Allocations, interval_s: float) -> None:
        """A kubelet that has lost its checkpoint never unprepares, which would block a device."""
        while True:
            for claim in self._claims.by_uid.values():
                with suppress(NpuError):  # The next sweep tries again.
                    is_gone = await allocations.read(claim.namespace, claim.name, claim.uid) is None
                    if is_gone and not await asyncio.to_thread(self._is_in_use, claim):
                        await self._claims.unprepare(claim.uid)
            await asyncio.sleep(interval_s)

    def _is_in_use(self, claim: Claim) -> bool:
        folders = (cluster_folder(self._inventory.state_dir, each) for each in claim.npc_clusters)
        return any(slot.held for each in folders for slot in read_slots(each / HOLDERS_FOLDER))

    async def _finish_uninstall(self, api: Api, poll_s: float) -> None:
        """The daemon's pod is deleted at the same time, and cannot end until it is unprepared."""
        if not await self._is_uninstalled(api):
            return
        logger.info("the plugin is uninstalled; it stops once the daemon has no claim")
        while any(claim.reserves for claim in self._claims.by_uid.values()):
            await asyncio.sleep(poll_s)
        for claim in self._claims.by_uid.values():
            logger.warning("%s is still prepared, so its pod cannot end without the driver", claim)
        self._claims.remove_files_if_unused()

    async def _is_uninstalled(self, api: Api) -> bool:
        if not self._settings.daemon_set:
            return False
        namespace, name = self._settings.daemon_set.split("/")
        try:
            manifest = await api.get(f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")
        except ApiError as error:
            return error.status in _UNINSTALLED
        return "deletionTimestamp" in manifest["metadata"]
