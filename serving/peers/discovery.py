"""What forwarding needs to know of the other daemons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Peer:
    host: str
    grpc_port: int
    http_port: int


class PeerDirectory(Protocol):
    def declares(self, model: str) -> bool:
        """Whether the Kubernetes cluster is meant to serve it, on whichever nodes. No I/O."""

    async def find(self, model: str, refresh: bool = False) -> Sequence[Peer]:
        """A few other daemons that have it ready. Never raises.

        `refresh` says that those given before have failed.
        """
