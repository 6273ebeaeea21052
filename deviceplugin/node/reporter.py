"""Labels the plugin's Node, and posts Events about its devices' health."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState

from daemonkit.backoff import Backoff
from daemonkit.events import events_path
from daemonkit.k8s import Api, ApiError, Json, connected
from deviceplugin.inventory.devices import HealthChange
from deviceplugin.node import events
from npu.errors import quoted

_T = TypeVar("_T")
logger = logging.getLogger(__name__)

_MAX_QUEUED_EVENTS = 256
_RELABEL_S = 300  # A Node that was deleted and created again has lost its labels.
# No retry can change these answers to an Event. A conflict means that an earlier try got through.
_FINAL = {HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY}


class NodeReporter:
    """The API server is optional: neither its outage nor its refusal affects the kubelet."""

    def __init__(self, node: str, labels: Mapping[str, str | None]) -> None:
        self._node = node
        self._labels = labels
        self._events: asyncio.Queue[Json] = asyncio.Queue(_MAX_QUEUED_EVENTS)

    def report(self, change: HealthChange) -> None:
        """Never waits. In a long outage the oldest Events are dropped."""
        if self._events.full():
            self._events.get_nowait()
        self._events.put_nowait(_event(self._node, change))

    async def run(self, *others: Callable[[Api], Coroutine[None, None, None]]) -> None:
        """Run until cancelled, and run `others` with the same client."""
        async with AsyncExitStack() as stack:
            api = await _retried("use Kubernetes", lambda: stack.enter_async_context(connected()))
            # Separate tasks, since an RBAC role may allow only some of them.
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_labels(api))
                tasks.create_task(self._post_events(api))
                for other in others:
                    tasks.create_task(other(api))

    async def _keep_labels(self, api: Api) -> None:
        label = partial(api.label_node, self._node, self._labels)
        while True:
            await _retried(f"label node {quoted(self._node)}", label)
            await asyncio.sleep(_RELABEL_S)

    async def _post_events(self, api: Api) -> None:
        while True:
            await _retried("create an event", partial(_post, api, await self._events.get()))


async def _post(api: Api, event: Json) -> None:
    try:
        await api.create(events_path(event), event)
    except ApiError as error:
        if error.status not in _FINAL:
            raise
        logger.warning("cannot create an event: %s; it will not be sent again", error)


async def _retried(purpose: str, request: Callable[[], Awaitable[_T]]) -> _T:
    """Retry after any error, for ever. Each kind of failure is logged once."""
    logged: set[int | None] = set()

    def log(state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if (status := getattr(error, "status", None)) not in logged:
            logged.add(status)
            logger.warning("cannot %s: %s; the cards work without it; retrying", purpose, error)

    async def attempt() -> _T:
        return await request()

    return await AsyncRetrying(wait=Backoff(0.5, 30), before_sleep=log)(attempt)


def _event(node: str, change: HealthChange) -> Json:
    # The kubelet, too, gives the name as the uid, and `kubectl describe node` looks for that.
    subject = {"kind": "Node", "name": node, "uid": node}
    reason = events.UNHEALTHY if change.problem else events.HEALTHY
    return events.event(node, subject, reason, str(change))
