"""A bidirectional stream in which every request gets one response."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

Answer = Callable[[bytes], Coroutine[Any, Any, bytes]]

# Enough to fill batches. Past it the stream is not read, and flow control holds the caller back.
MAX_UNANSWERED = 64


async def answer_stream(context: Any, answer: Answer, closing: asyncio.Event) -> None:
    """Work on the messages concurrently, and answer in their order.

    Order is all that tritonclient's callback has to match an error with its request. Once `closing`
    is set, what has been read is answered and the stream ends, even if the caller keeps it open.
    """
    room = asyncio.Semaphore(MAX_UNANSWERED)
    unanswered: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()

    async def read() -> None:
        while await room.acquire() and isinstance(message := await context.read(), bytes):
            unanswered.put_nowait(asyncio.create_task(answer(message)))

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: unanswered.put_nowait(None))
    closer = asyncio.create_task(closing.wait())
    closer.add_done_callback(lambda _: reader.cancel())
    try:
        while task := await unanswered.get():
            await context.write(await task)
            room.release()
    finally:  # If the caller has left, this takes its requests out of the models' queues.
        closer.cancel()
        reader.cancel()
        while not unanswered.empty():
            if task := unanswered.get_nowait():
                task.cancel()
    if reader.cancelled():
        context.set_code(grpc.StatusCode.UNAVAILABLE)
        context.set_details("the daemon is shutting down; try another one")
    else:
        reader.result()
