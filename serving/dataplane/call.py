"""What the data plane needs to know of an incoming call, on any transport."""

from abc import ABC, abstractmethod
from typing import ClassVar

from npu.errors import RunCancelledError
from npu.hardware.spec import MIB
from npu.memory_budget import SMALL_BYTES, MemoryBudget, Reservation
from serving.core.request import SequenceRequest
from serving.core.request_limits import SizeLimit
from serving.core.tensors import Buffer
from serving.errors import TooLargeError
from serving.peers.links import FORWARDED_HEADER, Link
from serving.security.tokens import bearer_digest, digest_of

# Memory is held in whole units. Less than one is bounded by the count of connections or calls, so
# a probe or a small request neither pays for the budget nor is refused by it.
UNIT_BYTES = 32 * 1024
# Of an answer that is made part by part, and is either kept until it is whole or not being read.
MAX_UNSENT_BYTES = 32 * MIB

AUTHORIZATION = "authorization"


class Call(ABC):
    """`model`, `version` and `body` are known once it is read, and are empty if it has none."""

    link: ClassVar[type[Link]]  # The connection that takes such a call on to a peer.
    protocol_headers: ClassVar[tuple[str, ...]] = ()  # The headers that must go with it.
    takes_hub_names: ClassVar[bool] = False  # Whether its `model` may be a Hub repository.

    model = ""
    version = ""
    body: Buffer = b""
    may_load = True  # Whether its token lets it cause a load on demand. The data plane sets it.
    may_stream = False  # Whether gRPC must forward it as a stream. HTTP can tell from the reply.
    has_sent = False  # Whether its answer has begun, so that it is too late for a status.

    has_token = False  # Whether its token was checked. The data plane sets it.
    sequences_per_connection = False  # The data plane sets it.
    sequence: SequenceRequest | None = None

    held_bytes = 0
    _request_bytes: int | None = None
    # One for all of the call, so that a call which is too large is not kept out by itself.
    _reservation: Reservation | None = None
    _has_ended = False

    def __init__(self, transfers: MemoryBudget) -> None:
        self._transfers = transfers

    def hold(self, size_bytes: int, output_bytes: int = 0, what: str = "the request") -> None:
        """Say what the call takes from now on, before allocating it. Raises if there is no room.

        `output_bytes` of that are a run's outputs, which the runtime has counted.
        """
        if size_bytes < UNIT_BYTES and not self.held_bytes:
            return
        if self._has_ended:
            raise RunCancelledError("the call has ended")  # But its conversion had not.
        size_bytes -= size_bytes % UNIT_BYTES
        reservation = self._reservation or Reservation(self._transfers, what, lasting=False)
        self._reservation = reservation
        if (size_bytes, output_bytes) != (self.held_bytes, reservation.counted_bytes):
            if output_bytes > SMALL_BYTES and size_bytes > self._transfers.most_bytes:
                output_bytes = 0  # It can never fit, whoever counts it.
            reservation.what = what
            reservation.resize(size_bytes, min(output_bytes, size_bytes))
            self.held_bytes = size_bytes

    def hold_answer(self, size_bytes: int) -> None:
        """Hold this much of a growing answer, beside what the call held when that began."""
        if size_bytes > MAX_UNSENT_BYTES:
            raise TooLargeError(
                f"expected at most {MAX_UNSENT_BYTES} bytes of an answer to be unsent, got more; "
                "ask for less, or stream the answer and keep reading it"
            )
        if self._request_bytes is None:
            self._request_bytes = self.held_bytes
        self.hold(self._request_bytes + size_bytes, what="the answer")

    def release(self) -> None:
        """The adapter calls this when the answer has left, or the call has failed."""
        self._has_ended, self.body = True, b""
        if self._reservation:
            self._reservation.release()

    def cache_scope(self, salt: str) -> bytes:
        """Or the time to a first token, or the count of cached ones, would give away a prompt."""
        token = bearer_digest(self.header(AUTHORIZATION)) or b""
        return digest_of(f"{token.hex()} {salt}")

    def join(self, sequence: SequenceRequest | None) -> None:
        """Say which of its caller's sequences it is in. The data plane settles that at its end."""
        self.sequence = sequence
        if not sequence:
            return
        token = bearer_digest(self.header(AUTHORIZATION)) if self.has_token else None
        # A client that started again on another daemon could come back to the old state here.
        # A peer's connections mean nothing: the peer has checked its client's.
        is_bound = self.sequences_per_connection and not self.header(FORWARDED_HEADER)
        sequence.owner = (token or b"") + (self.client_address.encode() if is_bound else b"")

    async def peek_sequence(self) -> SequenceRequest | None:
        """Read only that from its body, which stays whole for a peer."""
        return None

    @property
    @abstractmethod
    def client_address(self) -> str:
        """With the port, so that it tells connections apart."""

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

    @abstractmethod
    async def send(self, part: bytes) -> None:
        """Send a part of a streamed answer.

        It does not wait for the caller, or tokens would pile up in the engine, uncounted. What is
        unread is held, until the write timeout ends the call.
        """
