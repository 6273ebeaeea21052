"""The whole plugin, wired together: the cards, their health and the kubelet."""

import asyncio
import fcntl
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from deviceplugin.inventory import Inventory
from deviceplugin.registration import stay_registered
from npu.errors import NpuError
from npu.hardware.visibility import STATE_DIR_VARIABLE

logger = logging.getLogger(__name__)

_POLLS_PER_TOTALS = 15


async def run(state_dir: Path, cards: int, kubelet_dir: Path, poll_s: float = 1.0) -> None:
    """Run until cancelled. The cards stay, so that running pods go on computing."""
    with _sole_manager(state_dir):
        inventory = Inventory(state_dir, cards)
        if not cards:
            logger.warning("--cards is 0, so the device list is empty")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(stay_registered(inventory, kubelet_dir, poll_s))
                tasks.create_task(_every(poll_s, inventory.refresh))
                tasks.create_task(_every(poll_s * _POLLS_PER_TOTALS, inventory.keep_totals))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def _every(interval_s: float, action: Callable[[], Awaitable[None]]) -> None:
    while True:
        await action()
        await asyncio.sleep(interval_s)


@contextmanager
def _sole_manager(state_dir: Path) -> Iterator[None]:
    """With two plugins for one resource, an older kubelet drops both when the first one leaves."""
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
