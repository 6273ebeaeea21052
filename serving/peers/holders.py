"""What forwarding needs to know of the other daemons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Holder:
    host: str
    grpc_port: int
    http_port: int


class Holders(Protocol):
    def declares(self, model: str) -> bool:
        """Whether the cluster is meant to serve it, on whichever nodes. No I/O."""

    async def find(self, model: str, refresh: bool = False) -> Sequence[Holder]:
        """A few other daemons that have it ready. Never raises.

        `refresh` says that those given before have failed.
        """
