"""The limits that the adapters put on their connections."""

import resource
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

# HTTP, gRPC and the links to peers each get a fifth. The rest is for probes, workers and files.
_SHARE_OF_DESCRIPTORS = 5
# However many descriptors there are, each connection has buffers too.
MAX_DEFAULT_CONNECTIONS = 4096


@dataclass(frozen=True)
class ConnectionLimits:
    """A time of 0 is no limit. With no `max_connections`, the limit on descriptors decides."""

    read_timeout_s: float = 30.0
    write_timeout_s: float = 30.0
    idle_timeout_s: float = 300.0
    max_age_s: float = 0.0
    keepalive_s: float = 60.0
    max_connections: int | None = None

    def connections_per_protocol(self) -> int:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        by_default = min(descriptors // _SHARE_OF_DESCRIPTORS, MAX_DEFAULT_CONNECTIONS)
        return self.max_connections or by_default

    @property
    def check_interval_s(self) -> float:
        """How often transfers are compared with their timeouts."""
        return min(filter(None, (self.read_timeout_s / 4, self.write_timeout_s / 4, 0.5)))


class IdleConnection(Protocol):
    answered: int
    quiet_since_s: float


_Idle = TypeVar("_Idle", bound=IdleConnection)


def to_displace(idle: Sequence[_Idle]) -> list[_Idle]:
    """The longest idle first. A flood of connections that ask for nothing displaces only itself."""
    unused = [each for each in idle if not each.answered]
    candidates = unused if 2 * len(unused) > len(idle) else idle
    return sorted(candidates, key=lambda each: each.quiet_since_s)
