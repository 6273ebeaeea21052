"""Loads on demand, each shared by the requests that wait for the same model."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

# A load outlives its last caller by this long, so a client that times out and retries gets on.
GRACE_S = 10


@dataclass
class _Load:
    task: asyncio.Task[None]
    callers: set[asyncio.Future[None]] = field(default_factory=set)
    expiry: asyncio.TimerHandle | None = None


class SharedLoads:
    """Use it from one event loop. A load that nobody waits for any more is cancelled."""

    def __init__(self, load: Callable[[str], Coroutine[Any, Any, None]]) -> None:
        self._start = load
        self._loads: dict[str, _Load] = {}

    async def load(self, name: str) -> None:
        """Returns when the attempt has ended. That of a cancelled one has loaded nothing."""
        if (load := self._loads.get(name)) is None:
            load = self._loads[name] = _Load(asyncio.create_task(self._start(name)))
            load.task.add_done_callback(lambda _: self._finish(self._loads.pop(name)))
        if load.expiry:
            load.expiry.cancel()
        loop = asyncio.get_running_loop()
        load.callers.add(ended := loop.create_future())
        try:
            await ended
        finally:
            load.callers.remove(ended)
            if not (load.callers or load.task.done()):
                load.expiry = loop.call_later(GRACE_S, load.task.cancel)

    async def until_unwanted(self) -> None:
        """Wait until the callers that there are now have gone on."""
        if callers := [each for load in self._loads.values() for each in load.callers]:
            await asyncio.wait(callers)
        await asyncio.sleep(0)

    def abort(self, error: Exception) -> None:
        for load in self._loads.values():
            _resolve(load, error)
            load.task.cancel()

    def _finish(self, load: _Load) -> None:
        _resolve(load, None if load.task.cancelled() else load.task.exception())


def _resolve(load: _Load, error: BaseException | None) -> None:
    for caller in load.callers:
        if caller.done():
            continue
        if error:
            caller.set_exception(error)
        else:
            caller.set_result(None)
