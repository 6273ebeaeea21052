"""Telling the API server about the node: its labels, and events about its devices' health."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cached_property
from http import HTTPStatus

from deviceplugin.inventory.devices import HealthChange
from deviceplugin.node.api_server import ApiError, ApiServer

logger = logging.getLogger(__name__)

_COMPONENT = "stream-npu-plugin"
_MAX_WAITING_EVENTS = 256
_RELABEL_S = 300  # A Node that was deleted and made again has lost its labels.
_FIRST_RETRY_S = 0.5
_LAST_RETRY_S = 30
# No retry can change these answers to an event. A conflict means that an earlier try got through.
_FINAL = {HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY}


class NodeReporter:
    """Works on a daemon thread, so that the API server holds up neither the kubelet nor an exit."""

    def __init__(self, node: str, labels: Mapping[str, str | None]) -> None:
        self._node = node
        self._labels = labels
        self._labels_due = 0.0
        self._events: deque[dict[str, object]] = deque(maxlen=_MAX_WAITING_EVENTS)
        self._unsent: dict[str, object] | None = None
        self._news = threading.Event()
        self._complaints: dict[Callable[[], None], int | None] = {}
        threading.Thread(target=self._run, name="node-reporter", daemon=True).start()

    def report(self, change: HealthChange) -> None:
        """Never waits. In a long outage the oldest events are dropped."""
        self._events.append(_event(self._node, change))
        self._news.set()

    @cached_property
    def _api(self) -> ApiServer:
        return ApiServer()

    def _run(self) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            self._news.clear()
            # Both are tried, since a role may allow only one of them.
            succeeded = [self._attempt(job) for job in (self._send_labels, self._send_events)]
            if all(succeeded):
                retry_s = _FIRST_RETRY_S
                self._news.wait(self._labels_due - time.monotonic())
            else:
                self._news.wait(retry_s)
                retry_s = min(2 * retry_s, _LAST_RETRY_S)

    def _attempt(self, job: Callable[[], None]) -> bool:
        """Logs a failure once, however long it lasts."""
        try:
            job()
        except ApiError as error:
            if (job, error.status) not in self._complaints.items():
                logger.warning("%s; the cards work without this, and it will be tried again", error)
            self._complaints[job] = error.status
            return False
        self._complaints.pop(job, None)
        return True

    def _send_labels(self) -> None:
        if time.monotonic() >= self._labels_due:
            self._api.label_node(self._node, self._labels)
            self._labels_due = time.monotonic() + _RELABEL_S

    def _send_events(self) -> None:
        while self._unsent or self._events:
            self._unsent = self._unsent or self._events.popleft()
            try:
                self._api.create_event(self._unsent)
            except ApiError as error:
                if error.status not in _FINAL:
                    raise
                logger.warning("%s; it will not be sent again", error)
            self._unsent = None


def _event(node: str, change: HealthChange) -> dict[str, object]:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {
        "metadata": {"name": f"{_COMPONENT}.{uuid.uuid4().hex}"},
        # The kubelet, too, gives the name as the uid, and `kubectl describe node` looks for that.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        "type": "Warning" if change.problem else "Normal",
        "reason": "NPUUnhealthy" if change.problem else "NPUHealthy",
        "message": str(change),
        "source": {"component": _COMPONENT, "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
