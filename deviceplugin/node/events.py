"""The plugin's Events, about its Node and about pods."""

from daemonkit import events
from daemonkit.k8s import Json

UNHEALTHY, HEALTHY, EVICTED = "NPUUnhealthy", "NPUHealthy", "NPUEvicted"


def event(node: str, subject: Json, reason: str, message: str) -> Json:
    """`subject` has the object's kind, name and uid, and its namespace if it has one."""
    source = {"component": "stream-npu-plugin", "host": node}
    subject = {"apiVersion": "v1", **subject}
    return events.event(source, subject, reason, message, warning=reason != HEALTHY)
