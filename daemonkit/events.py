"""Kubernetes Events, in the core API's form."""

import uuid
from datetime import UTC, datetime

from daemonkit.k8s import Json

_MAX_MESSAGE_CHARACTERS = 1024


def event(source: Json, subject: Json, reason: str, message: str, *, warning: bool) -> Json:
    """`source` has a `component` and perhaps a `host`. `subject` is an object reference."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {
        "metadata": {"name": f"{source['component']}.{uuid.uuid4().hex}"},
        "involvedObject": subject,
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_MAX_MESSAGE_CHARACTERS],
        "source": source,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def events_path(event: Json) -> str:
    """An Event lives in its subject's namespace, or in `default` if that has none."""
    return f"/api/v1/namespaces/{event['involvedObject'].get('namespace', 'default')}/events"
