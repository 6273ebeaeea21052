"""A server that stops gives every caller a status, and resets none."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack

import pytest

from daemonkit.address import Address
from serving.api.http import connections
from serving.api.http.service import serve_http
from serving.api.kserve.http.routes import ADAPTER
from serving.core.connection_limits import ConnectionLimits
from serving.security.credentials import Credentials
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server, until

pytestmark = pytest.mark.anyio


def request(**parameters):
    tensor = {"name": "ids", "datatype": "INT64", "shape": [1], "data": [1]}
    body = json.dumps({"inputs": [tensor], "parameters": parameters})
    head = f"POST /v2/models/m/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """`stop` ends its HTTP server, which outwaits any silence. `connect` never yields to it."""
    monkeypatch.setattr(connections, "_LINGER_S", 600)
    put_model(tmp_path, "m", models.lookup())
    async with running_server(tmp_path) as rig, AsyncExitStack() as server:
        listening = Address("127.0.0.1", 0), Credentials(), ConnectionLimits()
        address = await server.enter_async_context(serve_http([ADAPTER], rig.plane, *listening))
        rig.connect = lambda: socket.create_connection((address.host, address.port), 60)
        rig.stop = server.aclose
        yield rig


async def answer(connection):
    """Its status, and whether it ends the connection."""
    received = b""
    while not received.endswith(b"}"):
        received += (more := await asyncio.to_thread(connection.recv, 4096))
        assert more
    return int(received.split()[1]), b"Connection: close" in received


def is_refused(rig):
    try:
        rig.connect().close()
    except ConnectionRefusedError:
        return True
    return False


async def test_a_connection_that_was_not_yet_accepted_is_answered(rig):
    await rig.local.drain()
    with rig.connect() as connection:
        connection.sendall(request())
        await rig.stop()
        assert await answer(connection) == (503, True)


@pytest.mark.parametrize("early_bytes", [0, 10, -10], ids=["idle", "in its head", "in its body"])
async def test_a_request_that_is_on_its_way_is_answered(rig, early_bytes):
    with rig.connect() as connection:
        connection.sendall(request())
        assert await answer(connection) == (200, False)
        connection.sendall(request()[:early_bytes])
        await rig.local.drain()
        stopping = asyncio.create_task(rig.stop())
        await until(lambda: is_refused(rig))
        connection.sendall(request()[early_bytes:])
        assert await answer(connection) == (503, True)
        await stopping
        assert connection.recv(1) == b""


async def test_a_stopping_daemon_sends_callers_elsewhere_unless_they_have_sequences(rig):
    with rig.connect() as plain, rig.connect() as stateful:
        stateful.sendall(request(sequence_id=1, sequence_start=True))
        await answer(stateful)
        rig.local.turn_unready(600)
        for each in (plain, stateful):
            each.sendall(request())
        assert [await answer(plain), await answer(stateful)] == [(200, True), (200, False)]
