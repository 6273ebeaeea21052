"""Callers that stall, trickle, never read, or only hold a connection open.

Each is a coroutine, which `in_background` runs until the daemon ends it or the block does. Its
result is the daemon's last word, or CUT if the connection was closed without one.
"""

import asyncio
import json
import math
import socket
import struct
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import count

from serving.api.kserve.grpc.protocol import INFER, METHODS
from serving.api.kserve.grpc.wire import field_header
from serving.core.tensors import ALL_DTYPES

CUT = "cut"
_ZEROS = memoryview(bytes(256 * 1024))
_POLL_S = 0.05


@dataclass(frozen=True)
class Zeros:
    """A request whose one input is all zeros, so that it is never in memory whole."""

    model: str
    name: str
    datatype: str
    shape: tuple

    @property
    def size_bytes(self):
        return math.prod(self.shape) * ALL_DTYPES[self.datatype].itemsize

    @property
    def _input(self):
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}

    def http_start(self):
        entry = self._input | {"parameters": {"binary_data_size": self.size_bytes}}
        text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}})
        return (
            f"POST /v2/models/{self.model}/infer HTTP/1.1\r\nHost: localhost\r\n"
            f"Inference-Header-Content-Length: {len(text)}\r\n"
            f"Content-Length: {len(text) + self.size_bytes}\r\n\r\n{text}"
        ).encode()

    def grpc_start(self):
        start = INFER.request(model_name=self.model, inputs=[self._input]).SerializeToString()
        start += field_header(7, self.size_bytes)
        return struct.pack(">xI", len(start) + self.size_bytes) + start


@contextmanager
def in_background(callers):
    """Runs the coroutines on another thread, and gives a future for each."""

    async def run():
        started.set_result((asyncio.get_running_loop(), stop := asyncio.Event()))
        await stop.wait()

    started = Future()
    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    loop, stop = started.result()
    try:
        yield [asyncio.run_coroutine_threadsafe(each, loop) for each in callers]
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


async def idle_connection(address, greeting=b""):
    async with _connected(address) as (reader, writer):
        writer.write(greeting)
        while await reader.read(4096):
            pass
    return CUT


async def http_upload(address, request, stall_at_bytes=math.inf, bytes_per_s=math.inf):
    """Like a stock client, it sends all that it means to before it reads the status."""
    async with _connected(address) as (reader, writer):
        writer.write(request.http_start())
        async for piece in _zeros(min(request.size_bytes, stall_at_bytes), bytes_per_s):
            writer.write(piece)
            await writer.drain()
        return _status(await reader.readline())
    return CUT


async def http_unread(address, request):
    """Reads no more of a successful answer than its status."""
    async with _connected(address) as (reader, writer):
        writer.write(request.http_start() + bytes(request.size_bytes))
        if (status := _status(await reader.readline())) != 200:
            return status
        state = writer.get_extra_info("socket").getsockopt
        writer.transport.pause_reading()
        while state(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\1":  # Established.
            await asyncio.sleep(_POLL_S)
    return CUT


async def grpc_upload(address, request, stall_at_bytes=math.inf, bytes_per_s=math.inf, calls=1):
    """Several `calls` share a connection. The result has the trailers of each, as raw HPACK."""

    async def upload(connection, stream):
        await connection.send(stream, request.grpc_start())
        async for piece in _zeros(min(request.size_bytes, stall_at_bytes), bytes_per_s):
            await connection.send(stream, piece)
        if stall_at_bytes >= request.size_bytes:
            connection.frame(_DATA, _END_STREAM, stream)

    return await _grpc_calls(address, INFER, upload, calls)


# `_Http2` never opens its flow-control window, so whatever is past 64 KiB stays unread.
grpc_unread = grpc_upload


async def grpc_unread_stream(address, request, requests=1000, stall_at_bytes=math.inf):
    async def ask(connection, stream):
        for _ in range(requests):
            await connection.send(stream, request.grpc_start())
            async for piece in _zeros(min(request.size_bytes, stall_at_bytes), math.inf):
                await connection.send(stream, piece)

    return await _grpc_calls(address, METHODS["ModelStreamInfer"], ask, 1)


@asynccontextmanager
async def _connected(address):
    host, _, port = address.rpartition(":")
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        reader, writer = await asyncio.open_connection(host.strip("[]"), port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


async def _zeros(size_bytes, bytes_per_s):
    step_bytes = math.ceil(min(len(_ZEROS), bytes_per_s * _POLL_S))
    for start in range(0, size_bytes, step_bytes):
        yield _ZEROS[: min(step_bytes, size_bytes - start)]
        await asyncio.sleep(step_bytes / bytes_per_s)


def _status(line):
    return int(line.split()[1]) if line else CUT


_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS, _INITIAL_WINDOW_SIZE = 4, 4
_DEFAULT_WINDOW_BYTES, _MAX_FRAME_BYTES = 65_535, 16_384
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, _SETTINGS, 0, 0, 0, 0, 0])


async def _grpc_calls(address, method, send, calls):
    async def call(connection):
        sending = asyncio.create_task(send(connection, stream := connection.open(method.path)))
        try:
            return await connection.ends[stream]
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async with _connected(address) as (reader, writer):
        connection = _Http2(reader, writer)
        listening = asyncio.create_task(connection.listen())
        try:
            return await asyncio.gather(*(call(connection) for _ in range(calls)))
        finally:
            listening.cancel()
    return [CUT] * calls


class _Http2:
    """Just enough of a client to stop part way through a message, which no stock one does."""

    def __init__(self, reader, writer):
        self._reader, self._writer, self._streams = reader, writer, count(1, 2)
        self._initial_bytes, self._credit_bytes = _DEFAULT_WINDOW_BYTES, defaultdict(int)
        self._updated, self.ends = asyncio.Event(), {}
        writer.write(HTTP2_GREETING)

    def frame(self, kind, flags, stream, payload=b""):
        header = len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream)
        if not self._writer.is_closing():
            self._writer.write(header + payload)

    def open(self, path):
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items())
        self.frame(_HEADERS, _END_HEADERS, stream := next(self._streams), block.encode())
        self.ends[stream] = asyncio.get_running_loop().create_future()
        return stream

    async def send(self, stream, data):
        credit = self._credit_bytes
        while data:
            room = min(_DEFAULT_WINDOW_BYTES + credit[0], self._initial_bytes + credit[stream])
            if (size := min(room, len(data), _MAX_FRAME_BYTES)) <= 0:
                self._updated.clear()
                await self._updated.wait()
                continue
            credit[0], credit[stream] = credit[0] - size, credit[stream] - size
            self.frame(_DATA, 0, stream, data[:size])
            data = data[size:]
            await self._writer.drain()

    async def listen(self):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                header = await self._reader.readexactly(9)
                payload = await self._reader.readexactly(int.from_bytes(header[:3]))
                self._take(*struct.unpack(">3xBBI", header), payload)
                self._updated.set()
        for stream in self.ends:
            self._end(stream, CUT)

    def _take(self, kind, flags, stream, payload):
        if kind == _WINDOW_UPDATE:
            self._credit_bytes[stream] += int.from_bytes(payload)
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._initial_bytes = settings.get(_INITIAL_WINDOW_SIZE, self._initial_bytes)
            self.frame(kind, _ACK, 0)
        elif kind == _PING and not flags & _ACK:
            self.frame(kind, _ACK, 0, payload)
        elif kind == _RST_STREAM or (kind == _HEADERS and flags & _END_STREAM):
            self._end(stream, payload.decode("latin-1"))

    def _end(self, stream, result):
        if not self.ends[stream].done():
            self.ends[stream].set_result(result)
