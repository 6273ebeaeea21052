"""The plugin's Events, about its Node and about pods."""

import uuid
from datetime import UTC, datetime

from daemonkit.k8s import Json

UNHEALTHY, HEALTHY, EVICTED = "NPUUnhealthy", "NPUHealthy", "NPUEvicted"
_COMPONENT = "stream-npu-plugin"


def events_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/events"


def event(node: str, subject: Json, reason: str, message: str) -> Json:
    """`subject` has the object's kind, name and uid, and its namespace if it has one."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {
        "metadata": {"name": f"{_COMPONENT}.{uuid.uuid4().hex}"},
        "involvedObject": {"apiVersion": "v1", **subject},
        "type": "Normal" if reason == HEALTHY else "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": _COMPONENT, "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
