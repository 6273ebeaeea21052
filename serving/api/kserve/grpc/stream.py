"""A bidirectional stream in which every request gets one response, or sends its own."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from itertools import takewhile
from typing import Any

from daemonkit.descriptors import Method
from npu.hardware.spec import MIB
from serving.api.kserve.grpc.call import GrpcCall, Rpc
from serving.errors import ShuttingDownError

Answer = Callable[[GrpcCall], Coroutine[Any, Any, bytes]]

# Enough to fill batches. Past either, flow control holds the caller back.
MAX_UNANSWERED = 64
MAX_UNANSWERED_BYTES = 32 * MIB


class _Answers:
    """The requests that have been read, and the order in which their messages are written.

    Order is all that tritonclient's callback has to match an error with its request. But a request
    that sends its answer in parts gives up its place, so that generations are interleaved.
    """

    def __init__(self) -> None:
        self.tasks: dict[GrpcCall, asyncio.Task[bytes]] = {}
        self.due: deque[tuple[GrpcCall, bytes | None]] = deque()  # None is the task's result.
        self.changed = asyncio.Event()
        self._in_order: deque[GrpcCall] = deque()

    @property
    def is_full(self) -> bool:
        held_bytes = sum(call.held_bytes or len(call.body) for call in self.tasks)
        return len(self.tasks) >= MAX_UNANSWERED or held_bytes >= MAX_UNANSWERED_BYTES

    def start(self, call: GrpcCall, answer: Answer) -> None:
        call.enqueue, call.take_turn = self._enqueue, self._take_turn
        self._in_order.append(call)
        self.tasks[call] = task = asyncio.create_task(answer(call))
        task.add_done_callback(lambda _: self._end(call))

    def cancel(self) -> None:
        self.due.clear()
        self._in_order.clear()
        while self.tasks:
            call, task = self.tasks.popitem()
            task.cancel()
            call.release()

    async def _take_turn(self, call: GrpcCall) -> None:
        """Wait for the earlier requests of its sequence, which it could otherwise overtake."""
        earlier = takewhile(lambda each: each is not call, self.tasks)
        tasks = [self.tasks[each] for each in earlier if each.lane in (None, call.lane)]
        if unfinished := [task for task in tasks if not task.done()]:
            await asyncio.wait(unfinished)

    def _enqueue(self, call: GrpcCall, part: bytes) -> None:
        self.due.append((call, part))
        if call in self._in_order:
            self._in_order.remove(call)
        self._advance()

    def _end(self, call: GrpcCall) -> None:
        if call.has_sent:
            self.due.append((call, None))
        self._advance()

    def _advance(self) -> None:
        while self._in_order and self.tasks[self._in_order[0]].done():
            self.due.append((self._in_order.popleft(), None))
        if self.due:
            self.changed.set()


async def answer_stream(rpc: Rpc, method: Method, answer: Answer, closing: asyncio.Event) -> None:
    """Work on the messages concurrently. An empty result is not written.

    Once `closing` is set, what has been read is answered and the stream ends, even if the caller
    keeps it open.
    """
    answers, was_answered = _Answers(), asyncio.Event()

    async def read_one() -> bool:
        while answers.is_full:
            was_answered.clear()
            await was_answered.wait()
        if (message := await rpc.read(is_optional=True)) is not None:
            answers.start(GrpcCall(rpc, method, message), answer)
        return message is not None

    async def read() -> None:
        while await read_one():  # A loop of its own would keep the last message while it waits.
            pass

    async def write_one(call: GrpcCall, part: bytes | None) -> None:
        if part is not None:
            await rpc.write(part)
            call.unsent_bytes -= len(part)
            return
        if result := answers.tasks[call].result():
            await rpc.write(result)
        del answers.tasks[call]
        call.release()
        was_answered.set()

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: answers.changed.set())
    closer = asyncio.create_task(closing.wait())
    closer.add_done_callback(lambda _: reader.cancel())
    try:
        while answers.tasks or not reader.done():
            if answers.due:
                await write_one(*answers.due.popleft())
            else:
                await answers.changed.wait()
                answers.changed.clear()
    finally:  # If the caller has left, this takes its requests out of the models' queues.
        closer.cancel()
        reader.cancel()
        answers.cancel()
        error = reader.exception() if reader.done() and not reader.cancelled() else None
    if error:
        raise error
    if reader.cancelled():
        raise ShuttingDownError()
