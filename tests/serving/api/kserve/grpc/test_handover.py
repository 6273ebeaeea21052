import asyncio

import pytest

from serving.api.kserve.grpc.handover import in_turn

pytestmark = pytest.mark.anyio


async def arriving(events, count):
    """Tasks whose large messages have just arrived, all in one pass of the event loop."""
    arrived, turn = asyncio.Event(), asyncio.Lock()

    async def read(number):
        await arrived.wait()
        events.append(number)
        asyncio.get_running_loop().call_soon(events.append, "other work")
        return number

    async def receive(number):
        return await in_turn(read(number), lambda: True, turn)

    tasks = [asyncio.create_task(receive(number)) for number in range(count)]
    await asyncio.sleep(0)
    arrived.set()
    await asyncio.sleep(0)
    return tasks


async def test_other_work_runs_between_the_copies():
    assert await asyncio.gather(*await arriving(events := [], 2)) == [0, 1]
    assert events == [0, "other work", 1, "other work"]


async def test_a_message_whose_call_is_cancelled_is_still_taken_from_grpc():
    (task,) = await arriving(events := [], 1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert events[0] == 0
