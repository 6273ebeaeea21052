"""`stc plugin`: its flags, environment and signals."""

import asyncio
import logging
import os
import signal
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from npu.hardware.node import NODE_STATE_DIR
from npu.hardware.visibility import configured_state_dir

MAX_CARDS = 64


def plugin(
    cards: Annotated[
        int, typer.Option(min=0, max=MAX_CARDS, help="How many cards this node has.")
    ] = 1,
    kubelet_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder that holds kubelet.sock.")
    ] = Path("/var/lib/kubelet/device-plugins"),
) -> None:
    """Make this node's cards and offer them to the kubelet as stream.com/npu."""
    from deviceplugin.plugin import run

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    state_dir = configured_state_dir(os.environ) or NODE_STATE_DIR
    asyncio.run(_until_signalled(run(state_dir, cards, kubelet_dir.absolute())))


async def _until_signalled(work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
