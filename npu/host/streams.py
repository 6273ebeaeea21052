"""Streams: queues of work that runs in order while the host goes on.

A task can wait only for tasks that were queued before it, so streams cannot deadlock.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from npu.errors import DeviceError, InputError
from npu.host.arguments import Arguments, adopt
from npu.host.events import Event, Launch, checked_event, refuse_on_a_stream
from npu.runtime.device.clock import card_clock
from npu.runtime.eager.pending import Failure, Point, Uses, refuse_after_fork
from npu.runtime.eager.tensor import Tensor

_T = TypeVar("_T")

# Told how a task ended: with None, or with the failure that it caused or was skipped for.
_Ending = Callable[[Failure | None], None]


class _Task(NamedTuple):
    work: Callable[[], object]
    ending: _Ending
    uses: Sequence[Uses]
    end: Point
    earliest_card_ns: float


def _nothing(*_: object) -> None:
    """The work of a task that only marks a place."""


class Stream:
    """Runs what it is given in order, each piece on the device that its tensors are on.

    After an error it skips its work until `synchronize` has raised that error. It has a thread
    only while it has work.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: deque[_Task] = deque()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._card_ns = 0.0
        self._failure: Failure | None = None
        self._is_closed = False

    def launch(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Launch[_T]:
        """Call a function in its turn: an operator, a kernel, a session's `run_on_device` or any.

        Arrays among the arguments are copied now, and earlier launches stand for their results.
        """
        if not callable(function):
            raise InputError(
                f"cannot launch this {type(function).__name__}: expected a function, "
                "such as a kernel, an operator or a session's run_on_device"
            )
        arguments = Arguments(args, kwargs)
        work = partial(copy_context().run, arguments.apply, function)
        return Launch(self._give(work, partial(_doubt, arguments.uses), arguments.uses))

    def record(self) -> Event:
        """An event that is reached when all the work given so far has ended."""
        return Event(self._give(_nothing))

    def wait(self, event: Event) -> None:
        """Hold later work back until `event` is reached. If its stream has failed, so does this."""
        self._give(checked_event(event)._point.join)

    def is_done(self) -> bool:
        """Whether all the work given so far has ended."""
        refuse_after_fork(self._pid)
        with self._lock:
            if not self._tasks:
                card_clock.witness(self._card_ns)
            return not self._tasks

    def synchronize(self) -> None:
        """Wait for all the work given so far, and raise its first error. The stream goes on."""
        if failure := self._drain(close=False):
            failure.throw()

    def close(self) -> None:
        """Synchronize, and take no more work."""
        if failure := self._drain(close=True):
            failure.throw()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """If the block raised, as on Ctrl-C, work that has not begun is dropped."""
        if error is None:
            self.close()
        elif self._pid == os.getpid():  # A forked child may leave the block by `sys.exit`.
            self._fail(Failure(DeviceError(f"its work was dropped after {error!r}"), is_news=False))
            self._drain(close=True)

    def _drain(self, close: bool) -> Failure | None:
        refuse_on_a_stream()
        refuse_after_fork(self._pid)
        with self._lock:
            self._is_closed |= close
            last, failure = self._tasks[-1].end if self._tasks else None, self._failure
            card_clock.witness(self._card_ns)
        if last is not None:
            last.wait()
            failure = last.failure
        # Here and not on the stream's thread, so that an interrupted wait loses no error.
        with self._lock:
            if failure is None or failure.is_over:
                return None
            if self._failure is failure:
                self._failure = None
            failure.is_over = True
        return failure

    def _give(
        self, work: Callable[[], object], ending: _Ending = _nothing, uses: Sequence[Uses] = ()
    ) -> Point:
        refuse_after_fork(self._pid)
        end = Point()
        with self._lock:
            if self._is_closed:
                raise DeviceError("the stream is closed; make another")
            if self._thread is None:
                self._thread = self._start()
            self._tasks.append(_Task(work, ending, uses, end, card_clock.earliest_start_ns()))
            for each in uses:
                each.ends.add(end)
        return end

    def _start(self) -> threading.Thread:
        # No daemon, so that a process finishes what it has queued before it ends.
        thread = threading.Thread(target=self._serve, name="npu-stream", daemon=False)
        try:
            thread.start()
        except RuntimeError as error:
            raise DeviceError(f"the stream cannot start its thread: {error}") from None
        return thread

    def _serve(self) -> None:
        card_clock.is_a_stream = True
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # Its start was interrupted, and the queue may have another by now.
            card_clock.catch_up(self._card_ns)
        while True:
            with self._lock:
                if not self._tasks:
                    self._thread = None
                    return
                end = self._tasks[0].end
            failure = self._run_first()
            with self._lock:
                self._tasks.popleft()
                self._card_ns = card_clock.now_ns
                end.reach(failure)
                del end, failure  # Whoever waited must find the result free to be collected.

    def _run_first(self) -> Failure | None:
        work, ending, uses, end, earliest_card_ns = self._tasks[0]
        card_clock.catch_up(earliest_card_ns)
        if (failure := self._failure) is None:
            try:
                end.value = work()
                adopt(end.value, end.value_uses)
            except BaseException as error:  # Even SystemExit must not strand the queue.
                failure = self._fail(Failure(error))
        ending(failure)
        for each in uses:
            each.finish(end)
        return failure

    def _fail(self, failure: Failure) -> Failure:
        """The first failure stands."""
        with self._lock:
            self._failure = self._failure or failure
            return self._failure


def perform(
    work: Callable[[], object],
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    stream: Stream | None,
) -> None:
    """Do it in its turn on `stream` or, without one, once streams have done with its tensors."""
    if not isinstance(stream, Stream | None):
        raise InputError(f"stream must be a Stream or None, not {type(stream).__name__}")
    uses = (*reads, *writes)
    for tensor in uses:
        tensor._stored.check_open()

    def checked_work() -> None:
        for tensor in reads:
            tensor._readable()
        work()

    if stream is not None:
        stream._give(checked_work, partial(_mark, writes), [each._uses for each in uses])
        return
    for tensor in uses:
        tensor._settle()
    checked_work()
    _mark(writes, None)


def _mark(written: Sequence[Tensor], failure: Failure | None) -> None:
    for tensor in written:
        tensor._unwritten = failure


def _doubt(arguments: Sequence[Uses], failure: Failure | None) -> None:
    if failure is not None:
        for each in arguments:
            each.doubt = failure
