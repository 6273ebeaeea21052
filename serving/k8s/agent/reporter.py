"""Publishes a daemon's NPUModelReport whenever it changes."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from daemonkit.backoff import Backoff
from daemonkit.k8s import Api, ApiError, Json
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.report import reports_path

_log = logging.getLogger(__name__)

_INTERVAL_S = 1
# In case someone has deleted it. An unchanged apply costs the server no write and no watch event.
_REWRITE_S = 300
_LAST_REPORT_S = 2


async def publish_reports(
    api: Api, settings: AgentSettings, describe: Callable[[], Json], urgent: asyncio.Event
) -> None:
    """Run until cancelled, and then publish a last one. Setting `urgent` ends a wait."""
    path = f"{reports_path(settings.namespace)}/{settings.pod}"
    written: Json | None = None
    written_s = 0.0

    async def write() -> None:
        nonlocal written, written_s
        report = describe()
        if report != written or time.monotonic() - written_s > _REWRITE_S:
            written = None  # A write that seems to fail may have been made.
            try:
                await api.apply(path, report)
                written, written_s = report, time.monotonic()
            except ApiError as error:
                _log.warning("cannot report to Kubernetes, and will try again: %s", error)

    backoff = Backoff(2 * _INTERVAL_S, 15)
    try:
        while True:
            urgent.clear()
            await write()
            if written:
                backoff.reset()
            with suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL_S if written else backoff.next_s()):
                    await urgent.wait()
    finally:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_REPORT_S):
                await write()
