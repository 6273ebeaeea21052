"""The limits that the adapters put on their connections."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConnectionLimits:
    """A time of 0 is no limit. With no `max_connections`, the limit on descriptors decides."""

    read_timeout_s: float = 30.0
    write_timeout_s: float = 30.0
    idle_timeout_s: float = 300.0
    max_age_s: float = 0.0
    keepalive_s: float = 60.0
    max_connections: int | None = None
