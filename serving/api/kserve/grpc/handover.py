"""Spaces out the copies in which gRPC hands over large messages.

It makes each on the event loop, when the `read` that waited for the message is resumed. Uploads
that began together end together, and their copies in a row would hold up the probes.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

_PAUSE_S = 0.005


@types.coroutine
def in_turn(
    read: Coroutine[Any, Any, Any], is_large: Callable[[], bool], turn: asyncio.Lock
) -> Generator[Any, None, Any]:
    """Like `await read`, but with a pause between the arrival of a large message and its copy."""
    try:
        awaited = read.send(None)
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = read.throw(error)
                continue
            if is_large():
                yield from _pause(read, turn).__await__()
            awaited = read.send(None)
    except StopIteration as end:
        return end.value


async def _pause(read: Coroutine[Any, Any, Any], turn: asyncio.Lock) -> None:
    try:
        async with turn:
            await asyncio.sleep(_PAUSE_S)
    except asyncio.CancelledError:
        with suppress(Exception):  # gRPC frees a message only by handing it over.
            read.send(None)
        raise
