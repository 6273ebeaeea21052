"""A bidirectional stream in which every request gets one response."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from daemonkit.descriptors import Method
from npu.hardware.spec import MIB
from serving.api.kserve.grpc.call import GrpcCall, Rpc
from serving.errors import ShuttingDownError

Answer = Callable[[GrpcCall], Coroutine[Any, Any, bytes]]

# Enough to fill batches. Past either, flow control holds the caller back.
MAX_UNANSWERED = 64
MAX_UNANSWERED_BYTES = 32 * MIB


async def answer_stream(rpc: Rpc, method: Method, answer: Answer, closing: asyncio.Event) -> None:
    """Work on the messages concurrently, and answer in their order.

    Order is all that tritonclient's callback has to match an error with its request. Once `closing`
    is set, what has been read is answered and the stream ends, even if the caller keeps it open.
    """
    unanswered: deque[tuple[GrpcCall, asyncio.Task[bytes]]] = deque()
    was_read, was_written = asyncio.Event(), asyncio.Event()

    def is_full() -> bool:
        held_bytes = sum(call.held_bytes or len(call.body) for call, _ in unanswered)
        return len(unanswered) >= MAX_UNANSWERED or held_bytes >= MAX_UNANSWERED_BYTES

    async def read_one() -> bool:
        while is_full():
            was_written.clear()
            await was_written.wait()
        if (message := await rpc.read(is_optional=True)) is not None:
            call = GrpcCall(rpc, method, message)
            unanswered.append((call, asyncio.create_task(answer(call))))
            was_read.set()
        return message is not None

    async def read() -> None:
        while await read_one():  # A loop of its own would keep the last message while it waits.
            pass

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: was_read.set())
    closer = asyncio.create_task(closing.wait())
    closer.add_done_callback(lambda _: reader.cancel())
    try:
        while unanswered or not reader.done():
            if unanswered:
                await rpc.write(await unanswered[0][1])
                unanswered.popleft()[0].release()
                was_written.set()
            else:
                await was_read.wait()
                was_read.clear()
    finally:  # If the caller has left, this takes its requests out of the models' queues.
        closer.cancel()
        reader.cancel()
        while unanswered:
            call, task = unanswered.popleft()
            task.cancel()
            call.release()
        error = reader.exception() if reader.done() and not reader.cancelled() else None
    if error:
        raise error
    if reader.cancelled():
        raise ShuttingDownError()
