"""Publishes a daemon's NPUModelReport whenever it changes."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from daemonkit.backoff import Backoff
from daemonkit.k8s import Api, ApiError
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.report import Report, reports_path

_log = logging.getLogger(__name__)

_INTERVAL_S = 1
# In case someone has deleted it. An unchanged apply costs the server no write and no watch event.
_REWRITE_S = 300


class Reporter:
    def __init__(self, api: Api, settings: AgentSettings, describe: Callable[[], Report]) -> None:
        self._api, self._pod, self._describe = api, settings.pod, describe
        self._path = f"{reports_path(settings.namespace)}/{settings.pod}"
        self._written: Report | None = None
        self._written_s = 0.0
        self._urgent = asyncio.Event()

    async def run(self) -> None:
        """Run until cancelled."""
        backoff = Backoff(2 * _INTERVAL_S, 15)
        while True:
            self._urgent.clear()
            if written := await self.write():
                backoff.reset()
            with suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL_S if written else backoff.next_s()):
                    await self._urgent.wait()

    def write_soon(self) -> None:
        self._urgent.set()

    async def write(self) -> bool:
        """Returns whether the API server now has the current report."""
        report = self._describe()
        if report != self._written or time.monotonic() - self._written_s > _REWRITE_S:
            self._written = None  # A write that seems to fail may have been made.
            try:
                await self._api.apply(self._path, report.manifest(self._pod))
            except ApiError as error:
                _log.warning("cannot report to Kubernetes, and will try again: %s", error)
                return False
            self._written, self._written_s = report, time.monotonic()
        return True
