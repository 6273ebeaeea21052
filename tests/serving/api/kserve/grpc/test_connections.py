"""Ending a call whose message is being read."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from npu.memory_budget import MemoryBudget
from serving.api.kserve.grpc.connections import Connections
from serving.core.connection_limits import ConnectionLimits
from serving.errors import ShuttingDownError


@pytest.mark.anyio
@pytest.mark.parametrize("has_arrived", [False, True])
async def test_a_call_is_aborted_only_if_its_handler_cannot_send_the_status(has_arrived):
    """gRPC logs an error if a call is aborted after its handler has returned."""
    arrival = asyncio.get_running_loop().create_future()

    async def read():
        return await arrival

    abort = AsyncMock(side_effect=lambda *_: arrival.set_result(b""))
    connections = Connections(MemoryBudget(), ConnectionLimits(), 1024, abort)
    reading = asyncio.create_task(connections.named("peer").read(Mock(read=read)))
    await asyncio.sleep(0)
    if has_arrived:
        arrival.set_result(b"message")
    connections.abort_uploads(ShuttingDownError())
    with pytest.raises(ShuttingDownError):
        await reading
    assert abort.await_count == (not has_arrived)
