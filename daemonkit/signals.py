"""Stopping a command cleanly."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress


async def until_signalled(work: Coroutine[None, None, None]) -> None:
    """Run `work`, and cancel it on SIGINT or SIGTERM. Only an entry point may call this."""
    task = asyncio.create_task(work)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
