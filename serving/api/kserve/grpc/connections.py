"""gRPC's connections: the memory of messages on their way in, timeouts, and displacement.

gRPC has no limit on the bytes that it buffers, and tells nothing of a message until it is whole.
So while a read is pending, the connection's socket is sampled: what it has received beyond the
messages that were handed over is in gRPC's buffers, and is charged to the budget.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import grpc

from npu.errors import HostMemoryFullError, NpuError, RunCancelledError
from npu.hardware.spec import MIB
from npu.memory_budget import MemoryBudget, Reservation
from serving.api.kserve.grpc.handover import in_turn
from serving.api.kserve.grpc.sockets import Socket, Sockets
from serving.api.progress import MIN_BYTES_PER_S, Pace
from serving.core.connection_limits import ConnectionLimits, to_displace
from serving.dataplane.call import UNIT_BYTES

# Ends a call with an error, though its handler is waiting for a message.
Abort = Callable[[Any, NpuError], Coroutine[Any, Any, None]]

# Loopback brings some tens of MiB in the first. The second is for streams that are only waiting.
_BUSY_SAMPLE_S, _QUIET_SAMPLE_S = 0.02, 0.05
_SCAN_S = 0.25
# With thousands of connections, they are sampled less often, to stay within this share of a CPU.
_SAMPLE_SHARE, _SCAN_SHARE = 0.2, 0.02

# Bytes on the wire that are no part of a message: a call's headers; pings and the like; and the
# frame headers, TLS records and window updates that grow with a message.
_CALL_BYTES, _PING_BYTES, _BYTES_PER_FRAMING_BYTE = 8192, 256, 128
_COPIES = 2  # gRPC copies a message to hand it over.
_LARGE_BYTES = 16 * MIB
_UNCHARGED_REQUESTS = 1024
_ABORT_S = 2
_LAG_S = 1  # A connection that lags by this much can be displaced.


@dataclass(slots=True)
class _Transfer:
    """A pending read or write. It has a `pace` from the first sample that sees it."""

    max_bytes: int
    is_optional: bool = False  # The next message of a stream need never come.
    pace: Pace | None = None
    started_s: float = 0.0
    started_bytes: int = 0
    error: NpuError | None = None
    has_ended: bool = False

    def is_late(self, now_s: float, moved_bytes: int, timeout_s: float) -> bool:
        if not self.pace:
            self.pace, self.started_s = Pace(now_s, moved_bytes), now_s
        # The connection's other calls may be what is moving, which must not excuse it for ever.
        overdue_s = now_s - self.started_s - self.max_bytes / MIN_BYTES_PER_S
        return 0 < timeout_s <= max(self.pace.update(now_s, moved_bytes), overdue_s)


class Connection:
    def __init__(self, owner: "Connections") -> None:
        self._owner = owner
        self.socket: Socket | None = None
        self.calls = self.answered = 0
        self.quiet_since_s = time.monotonic()
        self.reads: dict[Any, _Transfer] = {}  # By the call's context, oldest first.
        self._writes: dict[Any, _Transfer] = {}
        self._received_bytes = self._explained_bytes = self._uploaded_bytes = 0
        self.buffered_bytes = 0
        self._reservation = Reservation(owner.transfers, "the request", False)

    def begin(self, context: Any, requests: int, on_end: Callable[[], None]) -> None:
        """A call with that many `requests` at a time. Its task lasts until the response is sent."""

        def end(_: object) -> None:
            self._writes.pop(context, None)
            self.calls -= 1
            self._owner.requests -= requests
            self.answered += 1
            self.quiet_since_s = time.monotonic()
            on_end()

        self.calls += 1
        self._owner.requests += requests
        self._explained_bytes += _CALL_BYTES
        cast("asyncio.Task[None]", asyncio.current_task()).add_done_callback(end)

    async def read(self, context: Any, is_optional: bool = False) -> bytes | None:
        """The call's next message, if it has one. Raises what the call was aborted with."""
        self.reads[context] = read = _Transfer(self._owner.max_message_bytes, is_optional)
        self._owner.watch(self)
        message = None
        try:
            received = await in_turn(context.read(), self._has_large_message, self._owner.turn)
            message = None if received is grpc.aio.EOF else received
        except grpc.aio.AbortError as error:
            # The call keeps the error, and gRPC its buffers until the call goes.
            error.__traceback__ = None
        finally:
            self._end_read(context, message)
            read.has_ended = True
        if read.error:
            raise type(read.error)(*read.error.args)
        return message

    def begin_write(self, context: Any, size_bytes: int) -> None:
        self._writes[context] = _Transfer(size_bytes)
        self._explained_bytes += _framing_bytes(size_bytes)

    def end_write(self, context: Any) -> None:
        self._writes.pop(context, None)

    def check_reads(self, now_s: float) -> bool:
        """Abort those that are late or have no room. Returns whether an upload is under way."""
        before_bytes, seen = self._uploaded_bytes, [x for x in self.reads.items() if x[1].pace]
        self._sample()
        for context, read in tuple(self.reads.items()):
            if not read.pace:
                read.started_bytes = before_bytes
            if read.is_optional and self.buffered_bytes < UNIT_BYTES:
                read.pace = None
            if read.is_late(now_s, self._uploaded_bytes, self._owner.limits.read_timeout_s):
                late = RunCancelledError("the request came too slowly; see --read-timeout")
                self.abort(context, late)
        # The oldest are nearest their end. One that is new may be small, and has until next time.
        seen.sort(key=lambda each: not each[1].is_optional)
        while (error := self._charge()) and seen:
            self.abort(seen.pop()[0], error)
        return self._uploaded_bytes - before_bytes > UNIT_BYTES

    def check_writes(self, now_s: float) -> None:
        """gRPC cannot end a call whose write is pending, so the whole connection is cut."""
        if self.socket and self._writes:
            moved_bytes, limits = self.socket.traffic().delivered_bytes, self._owner.limits
            writes = self._writes.values()
            if any(each.is_late(now_s, moved_bytes, limits.write_timeout_s) for each in writes):
                self.hang_up()
        if not self.reads and self._explained_bytes:
            self._sample()
            self.buffered_bytes = 0

    @property
    def least_held_bytes(self) -> int:
        """For an inference. Unlike HTTP's, one connection may have any number of small ones."""
        return UNIT_BYTES if self._owner.requests > _UNCHARGED_REQUESTS else 0

    @property
    def lag_s(self) -> float:
        """How far behind its calls are, if every one of them waits for the caller."""
        transfers = [*self.reads.values(), *self._writes.values()]
        lags_s = [each.pace.lag_s if each.pace else 0.0 for each in transfers]
        return min(lags_s, default=0) if len(transfers) >= self.calls else 0

    def hang_up(self) -> None:
        if self.socket:
            self.socket.hang_up()

    def _has_large_message(self) -> bool:
        return self.buffered_bytes > _LARGE_BYTES

    def _sample(self) -> None:
        if not (self.socket and (received_bytes := self.socket.traffic().received_bytes)):
            return
        new_bytes = received_bytes - self._received_bytes - self._explained_bytes
        self._received_bytes, self._explained_bytes = received_bytes, 0
        if new_bytes > _PING_BYTES:
            self._uploaded_bytes += new_bytes
            self.buffered_bytes += new_bytes
        elif new_bytes < 0 and all(each.is_optional for each in self.reads.values()):
            # An earlier sample saw a call before its handler did. That is no upload of a stream.
            self.buffered_bytes = max(self.buffered_bytes + new_bytes, 0)

    def _charge(self) -> NpuError | None:
        size_bytes = _COPIES * (self.buffered_bytes - self.buffered_bytes % UNIT_BYTES)
        try:
            # Several requests must not pass for the one that may be larger than the budget.
            if len(self.reads) > 1 and size_bytes > self._owner.most_shared_bytes:
                raise HostMemoryFullError
            if size_bytes != self._reservation.size_bytes:
                self._reservation.resize(size_bytes)
        except NpuError as error:
            if len(self.reads) > 1:  # Even if together they never fit, each of them may.
                return HostMemoryFullError("too many requests are arriving; try again later")
            return error.with_traceback(None)
        return None

    def _end_read(self, context: Any, message: bytes | None) -> None:
        if not (read := self.reads.pop(context, None)):
            return
        if not read.pace:
            size_bytes = len(message or b"")
            self._explained_bytes += size_bytes + _framing_bytes(size_bytes)
        else:
            self._sample()
            if message is None:  # Its share is unknown. Too much left over is the safe mistake.
                alike = 1 + sum(x.is_optional == read.is_optional for x in self.reads.values())
                since_bytes = self._uploaded_bytes - read.started_bytes
                self.buffered_bytes -= min(since_bytes, self.buffered_bytes) // alike
            else:
                self.buffered_bytes = max(self.buffered_bytes - len(message), 0)
        if not self.reads:
            self.buffered_bytes = 0
        if _COPIES * self.buffered_bytes < self._reservation.size_bytes:
            self._charge()

    def abort(self, context: Any, error: NpuError) -> None:
        if not (read := self.reads.get(context)):
            return

        async def send_status() -> None:
            if not read.has_ended:  # Or its message came meanwhile, and its handler sends it.
                await self._owner.abort(context, error)

        def check() -> None:
            if not read.has_ended:  # Its status is stuck behind an unread answer.
                self.hang_up()

        read.error = error
        self._end_read(context, None)
        self._owner.start(send_status())
        asyncio.get_running_loop().call_later(_ABORT_S, check)


class Connections:
    """All of one server's. Use it from one event loop."""

    def __init__(
        self,
        transfers: MemoryBudget,
        limits: ConnectionLimits,
        max_message_bytes: int,
        abort: Abort,
    ) -> None:
        self.transfers, self.limits, self.abort = transfers, limits, abort
        self.max_message_bytes = max_message_bytes
        self.most_shared_bytes = max(transfers.limit_bytes, _COPIES * max_message_bytes)
        self._max_connections = limits.connections_per_protocol()
        self.requests = 0  # The most that the open calls can have under way.
        self.turn = asyncio.Lock()  # To have a large message handed over.
        self._by_peer: dict[str, Connection] = {}
        self._reading: set[Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._sockets = Sockets(0)

    @property
    def most_accepted(self) -> int:
        """gRPC closes any past this. The margin admits new ones until idle ones are displaced."""
        return self._max_connections + max(self._max_connections // 8, 4)

    def open(self, port: int) -> None:
        self._sockets = Sockets(port)
        self.start(self._scan_periodically())

    def close(self) -> None:
        self._sockets.stop_listening()
        for task in self._tasks:
            task.cancel()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def named(self, peer: str) -> Connection:
        return self._by_peer.get(peer) or self._by_peer.setdefault(peer, Connection(self))

    def abort_uploads(self, error: NpuError) -> None:
        """Streams are left to answer what they have read."""
        for connection in self._reading:
            for context in [x for x, read in connection.reads.items() if not read.is_optional]:
                connection.abort(context, error)

    def watch(self, connection: Connection) -> None:
        if not self._reading:
            asyncio.get_running_loop().call_later(_BUSY_SAMPLE_S, self._sample)
        self._reading.add(connection)

    def _sample(self) -> None:
        started_s, now_s = time.thread_time(), time.monotonic()
        self._reading = {each for each in self._reading if each.reads}
        if not all(each.socket for each in self._reading):
            self._scan()
        # Those that have sent least give way first, so that the others can finish.
        in_order = sorted(self._reading, key=lambda each: each.buffered_bytes)
        is_busy = sum(each.check_reads(now_s) for each in in_order)
        if self._reading:
            least_s = (time.thread_time() - started_s) / _SAMPLE_SHARE
            delay_s = max(_BUSY_SAMPLE_S if is_busy else _QUIET_SAMPLE_S, least_s)
            asyncio.get_running_loop().call_later(delay_s, self._sample)

    def _scan(self) -> None:
        try:
            found = self._sockets.connected()
        except OSError:  # No descriptor is left to look with, for now.
            return
        for peer, socket in found.items():
            self.named(peer).socket = socket
        self._by_peer = {peer: x for peer, x in self._by_peer.items() if x.calls or peer in found}

    async def _scan_periodically(self) -> None:
        while True:
            with suppress(OSError):
                await self._sockets.identify_new()
            started_s, now_s = time.thread_time(), time.monotonic()
            self._scan()
            for each in self._by_peer.values():
                each.check_writes(now_s)
            self._displace()
            least_s = (time.thread_time() - started_s) / _SCAN_SHARE
            await asyncio.sleep(max(min(_SCAN_S, self.limits.check_interval_s), least_s))

    def _displace(self) -> None:
        if (excess := len(everyone := self._by_peer.values()) - self._max_connections) > 0:
            idle = to_displace([each for each in everyone if not each.calls])
            for each in [*idle, *(x for x in everyone if x.lag_s >= _LAG_S)][:excess]:
                each.hang_up()


def _framing_bytes(message_bytes: int) -> int:
    return _PING_BYTES + message_bytes // _BYTES_PER_FRAMING_BYTE
