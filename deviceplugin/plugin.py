"""The whole plugin, wired together: the cards, their health, the kubelet and the API server."""

import asyncio
import fcntl
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from deviceplugin.config import Config
from deviceplugin.dra.cdi import CDI_DIR
from deviceplugin.dra.driver import Driver
from deviceplugin.inventory.allocations import ListAllocations
from deviceplugin.inventory.devices import Inventory
from deviceplugin.inventory.holders import prepare_holders_dir
from deviceplugin.kubelet.podresources import PodResources
from deviceplugin.kubelet.registration import clear_stale_sockets, stay_registered
from deviceplugin.kubelet.service import PluginService
from deviceplugin.kubelet.sockets import REGISTRY_DIR
from deviceplugin.node.eviction import Evictor
from deviceplugin.node.reporter import NodeReporter
from deviceplugin.resources import Mode, node_labels
from npu.errors import InputError, NpuError
from npu.hardware.access.visibility import STATE_DIR_VARIABLE
from npu.hardware.faults.injection import write_policy

logger = logging.getLogger(__name__)

_POLLS_PER_EVICTION_PASS = 4
_POLLS_PER_MAINTENANCE = 10
_POLLS_PER_TOTALS = 30


async def run(
    config: Config,
    state_dir: Path,
    kubelet_dir: Path,
    node_name: str | None = None,
    poll_s: float = 0.5,
    pod_resources_dir: Path | None = None,
    registry_dir: Path = REGISTRY_DIR,
    cdi_dir: Path = CDI_DIR,
    holders_dir: Path | None = None,
) -> None:
    """Run until cancelled. The cards and labels stay, so that running pods go on computing."""
    if config.uses_dra and not node_name:
        raise InputError("DRA publishes its cards for a Node; give --node-name")
    with _exclusive_lock(state_dir):
        clear_stale_sockets(kubelet_dir)
        try:
            write_policy(state_dir, config.health.policy())
        except NpuError as error:  # A holder may have filled the disk, and the cards still work.
            logger.error("the health settings are not in effect: %s", error)
        list_allocations = _allocations_source(pod_resources_dir)
        if holders_dir:
            prepare_holders_dir(holders_dir)
        inventory = Inventory(state_dir, config, list_allocations, holders_dir)
        modes = {device.mode for device in inventory.devices}
        if not modes:
            logger.warning("this node is configured with no cards, so the device list is empty")
        labels = node_labels(config.resource_prefix, len(config.group_of_each_card()), modes)
        reporter = NodeReporter(node_name, labels) if node_name else None
        try:
            async with asyncio.TaskGroup() as tasks:
                for mode in sorted((modes or {Mode.WHOLE}) - {Mode.DRA}):
                    resource = mode.resource(config.resource_prefix)
                    new_service = partial(PluginService, inventory, mode, config.placement)
                    tasks.create_task(stay_registered(resource, new_service, kubelet_dir, poll_s))
                driver = None
                if node_name and config.uses_dra:
                    driver = Driver(config, node_name, inventory, registry_dir, cdi_dir)
                    tasks.create_task(driver.run(poll_s))
                if node_name and reporter:
                    evictor = Evictor(
                        node_name,
                        config,
                        lambda: inventory.outages,
                        list_allocations,
                        claims_are_tainted=lambda: driver is not None and driver.taints_devices(),
                    )
                    evict = partial(evictor.run, interval_s=poll_s * _POLLS_PER_EVICTION_PASS)
                    tasks.create_task(reporter.run(evict))
                tasks.create_task(_report_health(inventory, reporter))
                tasks.create_task(_every(poll_s, inventory.refresh))
                tasks.create_task(_every(poll_s * _POLLS_PER_MAINTENANCE, inventory.maintain))
                tasks.create_task(_every(poll_s * _POLLS_PER_TOTALS, inventory.keep_totals))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def _allocations_source(pod_resources_dir: Path | None) -> ListAllocations:
    """A folder without a socket is a kubelet that is restarting, and worth waiting for."""
    if pod_resources_dir and os.path.isdir(pod_resources_dir):  # noqa: PTH112 (it never raises)
        return PodResources(pod_resources_dir).allocations
    logger.warning(
        "without the kubelet's pod-resources folder the plugin sees processes but no pods, "
        "so it warns and evicts none; check --pod-resources-dir"
    )
    return frozenset


async def _report_health(inventory: Inventory, reporter: NodeReporter | None) -> None:
    async for change in inventory.health_changes():
        logger.log(logging.WARNING if change.problem else logging.INFO, "%s", change)
        if reporter:
            reporter.report(change)


async def _every(interval_s: float, action: Callable[[], Awaitable[None]]) -> None:
    while True:
        await action()
        await asyncio.sleep(interval_s)


@contextmanager
def _exclusive_lock(state_dir: Path) -> Iterator[None]:
    """With two plugins for one resource, an older kubelet drops both when the first exits."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise NpuError(
            f"cannot keep cards in {state_dir}: {error.strerror}; "
            f"set {STATE_DIR_VARIABLE} to a folder that you can write"
        ) from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise NpuError(f"another `stc plugin` manages {state_dir}; stop it first") from error
        yield
    finally:
        os.close(descriptor)
