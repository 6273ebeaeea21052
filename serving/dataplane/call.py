"""What the data plane needs to know of an incoming call, on any transport."""

from abc import ABC, abstractmethod
from typing import ClassVar

from serving.core.request_limits import SizeLimit
from serving.peers.links import Link


class Call(ABC):
    """`model`, `version` and `body` are known once it is read, and are empty if it has none."""

    link: ClassVar[type[Link]]  # The connection that takes such a call on to a peer.
    protocol_headers: ClassVar[tuple[str, ...]] = ()  # The headers that must go with it.

    model = ""
    version = ""
    body = b""
    may_load = True  # Whether its token lets it cause a load on demand. The data plane sets it.

    @property
    @abstractmethod
    def path(self) -> str:
        """Where a peer takes the same call."""

    @abstractmethod
    def header(self, name: str) -> str | None:
        """The data plane gives `name` in lower case."""

    @abstractmethod
    async def read(self, limit: SizeLimit) -> None:
        """Receive the body, and parse as much of it as it takes to know the model."""
