"""HTTP connections: how many there are, whose turn it is to be read, and when they are cut off."""

import asyncio
import math
import random
import socket
import ssl
import struct
import time
from collections import deque
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from daemonkit.address import Address, listening_socket
from serving.api.progress import Pace, Traffic, traffic_of
from serving.core.connection_limits import ConnectionLimits, to_displace
from serving.errors import ShuttingDownError

# A burst of new connections should be refused by the queue, at once, and not dropped by the kernel.
_BACKLOG = 1024

# So that one pass of the event loop stays short, however many callers connect or upload.
_ACCEPTS_PER_PASS = 8
_BULK_READS_PER_PASS, _BULK_BYTES = 8, 16 * 1024

# A connection can be displaced once it has been idle, or has lagged, for this long.
_IDLE_S, _LAG_S = 0.05, 1.0
_STOP_POLL_S = 0.01
# A stopping daemon closes a connection only after this much silence, or it would reset a request
# that is on its way. The last moments before its deadline are for telling those that never pause.
_LINGER_S, _LAST_CALL_S = 0.5, 0.1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_KEEPALIVE_PROBES, _MAX_KEEPALIVE_S = 3, 32767


class Connection(web.RequestHandler):
    """aiohttp's protocol, which also knows whether the daemon or the caller is being waited for."""

    def __init__(self, listener: "Listener", accepted: socket.socket) -> None:
        limits = listener.limits
        super().__init__(
            listener.server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=limits.idle_timeout_s or math.inf,
            tcp_keepalive=False,
            **listener.options,
        )
        self._listener, self._socket = listener, accepted
        self._wire: asyncio.Transport | None = None  # aiohttp forgets its own before it is closed.
        self.answered, self.quiet_since_s = 0, time.monotonic()
        # Connections that were made together should not all come back together.
        age_s = limits.max_age_s * random.uniform(0.9, 1.1)
        self._ends_s = self.quiet_since_s + age_s if age_s else None
        self._body: StreamReader = EMPTY_PAYLOAD
        self._is_reading_head = self._is_handling = self._is_throttled = False
        self._is_in_sequence = self._has_had_sequences = False
        self._transfer: tuple[int, bool] | None = None
        self._pace = Pace(0, 0)
        self._heard_bytes, self._heard_s = -1, 0.0

    def connection_made(self, transport: Any) -> None:
        self._wire = transport
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._listener.connections.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_pipelined = self._is_handling and self._body.is_eof()
        if data and not self._is_handling and self._body.is_eof():
            self._is_reading_head = True
        super().data_received(data)
        if len(data) >= _BULK_BYTES and self.transport and self.transport.is_reading():
            # aiohttp would buffer the bodies of dozens of requests that wait for their turn.
            self._is_throttled = is_pipelined or self._listener.must_wait(self)
            if self._is_throttled:
                self.transport.pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        super().resume_reading(resume_parser)
        if self._is_throttled and self.transport:
            self.transport.pause_reading()

    def take_turn(self) -> None:
        was_throttled, self._is_throttled = self._is_throttled, False
        if was_throttled and self.transport and not self.transport.is_closing():
            self.transport.resume_reading()

    def begin(self, request: web.BaseRequest) -> None:
        self._body, self._is_reading_head, self._is_handling = request.content, False, True

    def close_if_expired(self, response: web.StreamResponse, is_stopping: bool) -> None:
        """By `Connection: close`, as closing when idle would race with the next request."""
        if self._ends_s:
            is_expired = is_stopping or time.monotonic() >= self._ends_s
        else:  # With no maximum age, a caller may count on one connection for many sequences.
            is_expired = is_stopping and not self._has_had_sequences
        if self._listener.is_closing or (is_expired and not self._is_in_sequence):
            response.force_close()
        self._is_in_sequence = False

    def carry_sequence(self, goes_on: bool) -> None:
        """Outlive this answer if its sequence goes on, as a new connection may go elsewhere."""
        self._is_in_sequence, self._has_had_sequences = goes_on, True

    async def finish_response(self, *arguments: Any) -> tuple[web.StreamResponse, bool]:
        try:
            return await super().finish_response(*arguments)
        finally:
            self._is_handling, self.quiet_since_s = False, time.monotonic()
            self.answered += 1
            if self._is_throttled:
                self.take_turn()
            if self._body.exception():  # aiohttp would go on reading it, and log the error.
                self.force_close()

    @property
    def is_idle(self) -> bool:
        return not (self._is_handling or self._is_reading_head) and self._body.is_eof()

    @property
    def lag_s(self) -> float:
        return self._pace.lag_s if self._transfer and self._transfer[0] == self.answered else 0

    @property
    def traffic(self) -> Traffic:
        with suppress(OSError):
            return traffic_of(self._socket)
        return Traffic()

    def check_pace(self, now_s: float) -> None:
        """A request that is merely running has no timeout here."""
        delivered_bytes, received_bytes, unsent_bytes = self.traffic
        limits, is_sending = self._listener.limits, unsent_bytes > 0
        if not (is_sending or self._is_reading_head or not self._body.is_eof()):
            self._transfer = None
            return
        moved_bytes = delivered_bytes if is_sending else received_bytes
        if self._transfer != (self.answered, is_sending):
            self._transfer, self._pace = (self.answered, is_sending), Pace(now_s, moved_bytes)
        timeout_s = limits.write_timeout_s if is_sending else limits.read_timeout_s
        if 0 < timeout_s <= self._pace.update(now_s, moved_bytes):
            late = web.HTTPRequestTimeout(text="the body came too slowly; see --read-timeout")
            if is_sending or not self._refuse_upload(late):
                self.abort()

    def wind_down(self, now_s: float, linger_s: float) -> None:
        """Called again and again while the daemon stops. An answer under way is sent whole."""
        if (received_bytes := self.traffic.received_bytes) != self._heard_bytes:
            self._heard_bytes, self._heard_s = received_bytes, now_s
        if now_s - max(self._heard_s, self.quiet_since_s) < linger_s:
            return
        if self._is_handling:
            self._refuse_upload(ShuttingDownError())
        elif self._wire and not self._wire.is_closing():
            self.force_close()
        elif not self.traffic.unsent_bytes:  # TLS would wait for the caller to close its side.
            self.abort()

    def abort(self) -> None:
        self._listener.connections.discard(self)
        with suppress(OSError):  # A reset frees what the kernel has still to send.
            if self.traffic.unsent_bytes:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        if self._wire:
            self._wire.abort()
        else:  # In its TLS handshake, which this ends.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _refuse_upload(self, error: Exception) -> bool:
        """Whether a handler was reading the body, and so can tell the caller why."""
        is_reading = self._is_handling and not (self._body.is_eof() or self._body.exception())
        if is_reading:
            self._body.set_exception(error)
        return is_reading


class Listener:
    """Accepts up to the limit. Then a new connection displaces an idle one, or waits for one."""

    def __init__(
        self,
        server: web.Server,
        address: Address,
        tls: ssl.SSLContext | None,
        limits: ConnectionLimits,
        **options: Any,
    ) -> None:
        self.server, self.limits, self.options, self._tls = server, limits, options, tls
        self.connections: set[Connection] = set()
        self._max_connections = limits.connections_per_protocol()
        self._socket = _socket_with_keepalive(address, limits.keepalive_s)
        self.address = Address(address.host, self._socket.getsockname()[1])
        self._loop = asyncio.get_running_loop()
        self._throttled: deque[Connection] = deque()
        self._bulk_reads = 0
        self.is_closing = False
        self._tasks = {asyncio.create_task(self._check_paces())}
        self._listen()

    async def close(self, grace_s: float) -> None:
        """Each connection's next answer is its last, and says so. New ones are refused."""
        self.is_closing, deadline_s = True, time.monotonic() + grace_s
        self._stop_listening()
        try:
            while self.connections:
                now_s = time.monotonic()
                for each in tuple(self.connections):
                    each.wind_down(now_s, min(_LINGER_S, deadline_s - now_s - _LAST_CALL_S))
                await asyncio.sleep(_STOP_POLL_S)
                if now_s >= deadline_s:
                    break
        finally:
            for each in tuple(self.connections):
                each.abort()
            for task in self._tasks:
                task.cancel()

    def must_wait(self, connection: Connection) -> bool:
        """After a large read. Callers who send without pause are read in turn."""
        if not self._bulk_reads:
            self._loop.call_soon(self._next_turn)
        self._bulk_reads += 1
        if must_wait := bool(self._throttled) or self._bulk_reads > _BULK_READS_PER_PASS:
            self._throttled.append(connection)
        return must_wait

    def _next_turn(self) -> None:
        for _ in range(min(len(self._throttled), _BULK_READS_PER_PASS)):
            self._throttled.popleft().take_turn()
        self._bulk_reads = len(self._throttled)
        if self._throttled:
            self._loop.call_soon(self._next_turn)

    def _stop_listening(self) -> None:
        """The kernel would reset the connections that it has made and the daemon has not taken."""
        self._loop.remove_reader(self._socket)
        with self._socket, suppress(OSError):
            for _ in range(_BACKLOG):
                self._adopt(self._socket.accept()[0])

    def _listen(self) -> None:
        if not self.is_closing:
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_PASS):
            displaced = None
            is_full = len(self.connections) >= self._max_connections
            if is_full and not (displaced := self._least_needed()):
                return self._listen_later()
            try:
                accepted, _address = self._socket.accept()
            except BlockingIOError:
                break
            except OSError:  # Out of descriptors, say.
                return self._listen_later()
            if displaced:
                displaced.abort()
            self._adopt(accepted)
        return None

    def _adopt(self, accepted: socket.socket) -> None:
        self.connections.add(connection := Connection(self, accepted))
        self._tasks.add(task := asyncio.create_task(self._open(connection, accepted)))
        task.add_done_callback(self._tasks.discard)

    def _listen_later(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.call_later(_IDLE_S, self._listen)

    def _least_needed(self) -> Connection | None:
        idle = [each for each in self.connections if each.is_idle]
        for each in to_displace(idle):
            if time.monotonic() - each.quiet_since_s < _IDLE_S:
                break
            if not each.traffic.unsent_bytes:
                return each
        slowest = max(self.connections, key=lambda each: each.lag_s)
        return slowest if slowest.lag_s >= _LAG_S else None

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        timeout_s = (self.limits.read_timeout_s or math.inf) if self._tls else None
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection, accepted, ssl=self._tls, ssl_handshake_timeout=timeout_s
            )
        except OSError:
            self.connections.discard(connection)

    async def _check_paces(self) -> None:
        while True:
            await asyncio.sleep(self.limits.check_interval_s)
            now_s = time.monotonic()
            for each in tuple(self.connections):
                each.check_pace(now_s)


def _socket_with_keepalive(address: Address, keepalive_s: float) -> socket.socket:
    """Accepted sockets inherit its options. HTTP has no pings, so TCP keepalive stands in."""
    made = listening_socket(address, _BACKLOG)
    made.setblocking(False)
    if keepalive_s:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            seconds = math.ceil(min(keepalive_s, _MAX_KEEPALIVE_S))
            made.setsockopt(socket.IPPROTO_TCP, option, seconds)
    return made
