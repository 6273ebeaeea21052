"""Connections to other daemons. A request is forwarded undecoded, on its own transport."""

import asyncio
import io
import json
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp
import grpc
from yarl import URL

from daemonkit.address import Address
from serving.core.request import SequenceRequest
from serving.core.tensors import Buffer, slices
from serving.errors import Outcome, RelayedError
from serving.security.tls import Tls

# A request with this header has made its one hop. If it fails, the other header names its outcome,
# which tells the peer's own refusals from a failure of the network.
FORWARDED_HEADER = "stc-forwarded"
OUTCOME_HEADER = "stc-outcome"
# gRPC's Content-Length: a large answer's size, sent ahead so that its memory can be reserved.
SIZE_HEADER = "stc-size"

EVENT_STREAM = "text/event-stream"
# gRPC's sign that the messages after it are the parts of one answer.
STREAM_START = b""
_REFUSAL_FIELD = f"{OUTCOME_HEADER}: ".encode()

# gRPC has a message that it receives in its own buffers, then in pieces, and then joined.
_RECEIVED_COPIES = 3
_SLICE_BYTES = 256 * 1024

# A pod that is gone sends no reset. A silent connection is pinged, and dropped if it stays so.
PING_INTERVAL_S = 1
_SILENCE_S = 2

_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", _SILENCE_S * 1000),  # In fact the time limit for connecting.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", PING_INTERVAL_S * 1000),
    ("grpc.keepalive_timeout_ms", _SILENCE_S * 1000),
    ("grpc.http2.ping_timeout_ms", _SILENCE_S * 1000),
    ("grpc.http2.max_pings_without_data", 0),
)


class UnreachableError(Exception):
    """No answer came from the peer."""


@dataclass(frozen=True)
class Peer:
    host: str
    grpc_port: int
    http_port: int
    pod: str = ""


@dataclass(frozen=True)
class PeerRequest:
    """Headers are named in lower case. It has no deadline: the caller's cancels it.

    `hold` is told how much memory the request and its reply take, and raises if there is no room.
    `relay` is given each part of a streamed answer as it comes, and then the reply is empty. On
    gRPC only a request that `may_stream` can get one, and its path is that of a stream.
    """

    model: str
    path: str
    body: Buffer
    headers: Mapping[str, str]
    is_inference: bool
    hold: Callable[[int], None]
    relay: Callable[[bytes], Awaitable[None]]
    may_stream: bool = False
    sequence: SequenceRequest | None = None


@dataclass(frozen=True)
class PeerReply:
    """Only HTTP has a use for the status and the headers."""

    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


class Link(Protocol):
    def __init__(self, peer: Peer, tls: Tls | None) -> None: ...

    async def send(self, request: PeerRequest) -> PeerReply:
        """Raises RelayedError for the peer's own refusal, or else UnreachableError."""

    async def close(self) -> None: ...


class GrpcLink:
    def __init__(self, peer: Peer, tls: Tls | None) -> None:
        target = str(Address(peer.host, peer.grpc_port))
        if tls is None:
            self._channel = grpc.aio.insecure_channel(target, _GRPC_OPTIONS)
            return
        credentials = grpc.ssl_channel_credentials(
            tls.peer_ca, tls.private_key, tls.certificate_chain
        )
        name = ("grpc.ssl_target_name_override", tls.peer_name or peer.host)
        self._channel = grpc.aio.secure_channel(target, credentials, (*_GRPC_OPTIONS, name))

    async def send(self, request: PeerRequest) -> PeerReply:
        request.hold(sent_bytes := 2 * len(request.body))  # gRPC sends a copy.
        metadata = tuple(_forwarded_headers(request).items())
        channel: Any = self._channel
        method = channel.unary_stream if request.may_stream else channel.unary_unary
        call = method(request.path)(request.body, metadata=metadata)
        try:
            size_bytes = int((await call.initial_metadata()).get(SIZE_HEADER, 0))
            request.hold(sent_bytes + _RECEIVED_COPIES * size_bytes)
            if not request.may_stream:
                return PeerReply(await call)
            if (message := await call.read()) != STREAM_START:
                return PeerReply(message)
            while (message := await call.read()) is not grpc.aio.EOF:
                await request.relay(message)
            return PeerReply(b"")
        except grpc.aio.AioRpcError as error:
            message = error.details() or error.code().name
            if outcome := error.trailing_metadata().get(OUTCOME_HEADER):
                raise _relayed(str(outcome), message) from None
            raise UnreachableError(message) from None
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()


class HttpLink:
    def __init__(self, peer: Peer, tls: Tls | None) -> None:
        self._origin = f"{'https' if tls else 'http'}://{Address(peer.host, peer.http_port)}"
        self._name = tls.peer_name if tls else None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=tls.peer_context if tls else True, socket_factory=_keepalive_socket
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=_SILENCE_S),
            skip_auto_headers=("Accept-Encoding",),
            auto_decompress=False,
        )

    async def send(self, request: PeerRequest) -> PeerReply:
        try:
            async with self._session.request(
                "POST" if request.is_inference else "GET",
                URL(self._origin + request.path, encoded=True),
                data=_in_slices(request.body) if len(request.body) > _SLICE_BYTES else request.body,
                headers=_forwarded_headers(request) | {"Content-Length": str(len(request.body))},
                allow_redirects=False,
                server_hostname=self._name,
            ) as response:
                if response.content_type == EVENT_STREAM:
                    await _relay_events(response.content, request)
                    return PeerReply(b"")
                request.hold(len(request.body) + (response.content_length or 0))
                with io.BytesIO() as received:
                    while chunk := await response.content.readany():
                        received.write(chunk)
                    body = received.getvalue()
        except (aiohttp.ClientError, OSError) as error:
            raise UnreachableError(str(error) or type(error).__name__) from None
        if outcome := response.headers.get(OUTCOME_HEADER):
            raise _relayed_json(outcome, body)
        return PeerReply(body, response.status, response.headers)

    async def close(self) -> None:
        await self._session.close()


def refusal_event(outcome: Outcome, body: bytes) -> bytes:
    """Ends a forwarded stream with what would have been its outcome header and its body."""
    return b"%b%b %b\n\n" % (_REFUSAL_FIELD, outcome.encode(), body)


async def _relay_events(content: aiohttp.StreamReader, request: PeerRequest) -> None:
    """Only whole events go on, so that an error can follow them if the peer is lost."""
    pending = bytearray()
    while chunk := await content.readany():
        pending += chunk
        if (end := pending.rfind(b"\n\n", max(len(pending) - len(chunk) - 1, 0))) < 0:
            continue
        events, _, refusal = (b"\n" + pending[: end + 2]).partition(b"\n" + _REFUSAL_FIELD)
        del pending[: end + 2]
        if events:
            await request.relay(events[1:] + b"\n" if refusal else events[1:])
        if refusal:
            outcome, _, body = refusal.partition(b" ")
            raise _relayed_json(outcome.decode(), body)


async def _in_slices(body: Buffer) -> AsyncIterator[Buffer]:
    """Given a large body whole, aiohttp would copy it."""
    for piece in slices([body], _SLICE_BYTES):
        yield piece
        await asyncio.sleep(0)


def _forwarded_headers(request: PeerRequest) -> dict[str, str]:
    """The libraries accept characters in a header that they refuse to send."""
    headers = {name: re.sub(r"[^ -~]", " ", value) for name, value in request.headers.items()}
    return headers | {FORWARDED_HEADER: "1"}


def _relayed_json(outcome: str, body: bytes) -> RelayedError:
    fields = json.loads(body)
    return _relayed(outcome, fields["error"], fields.get("param"), fields.get("code"))


def _relayed(outcome: str, message: str, *details: str | None) -> RelayedError:
    """During an upgrade, the peer may know outcomes that this daemon does not."""
    known = outcome in set(Outcome)
    return RelayedError(Outcome(outcome) if known else Outcome.INTERNAL_ERROR, message, *details)


def _keepalive_socket(address: tuple[Any, ...]) -> socket.socket:
    """HTTP has no pings, so TCP keepalive stands in for them."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PING_INTERVAL_S)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PING_INTERVAL_S)
    timeout_ms = (PING_INTERVAL_S + _SILENCE_S) * 1000
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return made
