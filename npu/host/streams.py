"""Streams: queues of work that runs in order while the host goes on.

A task can wait only for tasks that were queued before it, so streams cannot deadlock.
"""

import os
import threading
from collections import UserDict, deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from npu.errors import DeviceError, InputError
from npu.host.events import Event, Launch, checked_event, refuse_on_a_stream
from npu.runtime.device.clock import card_clock
from npu.runtime.eager.pending import Fence, PendingUses, StreamFailure, refuse_after_fork
from npu.runtime.eager.tensor import Tensor

_T = TypeVar("_T")

# Called when a task ends: with None, or with the failure that it caused or was skipped for.
_OnEnd = Callable[[StreamFailure | None], None]


class _Task(NamedTuple):
    work: Callable[[], object]
    on_end: _OnEnd
    uses: Sequence[PendingUses]
    end: Fence
    earliest_card_ns: float


def _no_op(*_: object) -> None:
    """The work of a task that only records an event."""


class Stream:
    """An in-order queue of work. Each task runs on the device that its tensors are on.

    After an error it skips its work until `synchronize` has raised that error. It has a thread only
    while it has work.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: deque[_Task] = deque()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._card_ns = 0.0
        self._failure: StreamFailure | None = None
        self._is_closed = False

    def launch(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Launch[_T]:
        """Queue a call of any function, such as an operator, a kernel or `run_on_device`.

        Arrays among the arguments are copied now, and earlier launches stand for their results.
        """
        if not callable(function):
            raise InputError(
                f"cannot launch this {type(function).__name__}: expected a function, "
                "such as a kernel, an operator or a session's run_on_device"
            )
        arguments = _Arguments(args, kwargs)
        work = partial(copy_context().run, arguments.apply, function)
        return Launch(self._enqueue(work, partial(_record_failure, arguments.uses), arguments.uses))

    def record(self) -> Event:
        """An event that is reached when all the work queued so far has ended."""
        return Event(self._enqueue(_no_op))

    def wait(self, event: Event) -> None:
        """Hold later work back until `event` is reached. If its stream has failed, so does this."""
        self._enqueue(checked_event(event)._fence.join)

    def is_done(self) -> bool:
        """Whether all the work queued so far has ended."""
        refuse_after_fork(self._pid)
        with self._lock:
            if not self._tasks:
                card_clock.observe(self._card_ns)
            return not self._tasks

    def synchronize(self) -> None:
        """Wait for all the work queued so far, and raise its first error. That clears it."""
        if failure := self._drain(close=False):
            failure.reraise()

    def close(self) -> None:
        """Synchronize, and take no more work."""
        if failure := self._drain(close=True):
            failure.reraise()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """If the block raised, as on Ctrl-C, work that has not begun is dropped."""
        if error is None:
            self.close()
        elif self._pid == os.getpid():  # A forked child may leave the block by `sys.exit`.
            dropped = DeviceError(f"its work was dropped after {error!r}")
            self._fail(StreamFailure(dropped, warn_if_unseen=False))
            self._drain(close=True)

    def _drain(self, close: bool) -> StreamFailure | None:
        refuse_on_a_stream()
        refuse_after_fork(self._pid)
        with self._lock:
            self._is_closed |= close
            last, failure = self._tasks[-1].end if self._tasks else None, self._failure
            card_clock.observe(self._card_ns)
        if last is not None:
            last.wait()
            failure = last.failure
        # Here and not on the stream's thread, so that an interrupted wait loses no error.
        with self._lock:
            if failure is None or failure.is_reported:
                return None
            if self._failure is failure:
                self._failure = None
            failure.is_reported = True
        return failure

    def _enqueue(
        self, work: Callable[[], object], on_end: _OnEnd = _no_op, uses: Sequence[PendingUses] = ()
    ) -> Fence:
        refuse_after_fork(self._pid)
        end = Fence()
        with self._lock:
            if self._is_closed:
                raise DeviceError("the stream is closed; make another")
            if self._thread is None:
                self._thread = self._start()
            self._tasks.append(_Task(work, on_end, uses, end, card_clock.earliest_start_ns()))
            for each in uses:
                each.ends.add(end)
        return end

    def _start(self) -> threading.Thread:
        # Not a daemon thread, so that a process finishes what it has queued before it ends.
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
                del end, failure  # Keep no reference that would delay freeing the result.

    def _run_first(self) -> StreamFailure | None:
        work, on_end, uses, end, earliest_card_ns = self._tasks[0]
        card_clock.catch_up(earliest_card_ns)
        if (failure := self._failure) is None:
            try:
                end.value = work()
                _track_result(end.value, end.value_uses)
            except BaseException as error:  # Even SystemExit must not strand the queue.
                failure = self._fail(StreamFailure(error))
        on_end(failure)
        for each in uses:
            each.finish(end)
        return failure

    def _fail(self, failure: StreamFailure) -> StreamFailure:
        """Record a failure, unless there is an earlier one. Returns whichever came first."""
        with self._lock:
            self._failure = self._failure or failure
            return self._failure


def run_in_order(
    work: Callable[[], object],
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    stream: Stream | None,
) -> None:
    """Queue the work on `stream` or, without one, wait for its tensors and do it now."""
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
        stream._enqueue(checked_work, partial(_record_write, writes), [each._uses for each in uses])
        return
    for tensor in uses:
        tensor._wait_for_streams()
    checked_work()
    _record_write(writes, None)


def _record_write(written: Sequence[Tensor], failure: StreamFailure | None) -> None:
    for tensor in written:
        tensor._write_failure = failure


def _record_failure(arguments: Sequence[PendingUses], failure: StreamFailure | None) -> None:
    if failure is not None:
        for each in arguments:
            each.failure = failure


class _Arguments:
    """Captures a launch's arguments when it is queued, and resolves them when it runs.

    Tensors and launches are also found inside lists, tuples and dicts, such as input feeds.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.uses: list[PendingUses] = []
        self._values = _tree_map(self._capture, (args, kwargs))

    def apply(self, function: Callable[..., Any]) -> Any:
        """Call the function, once the launches among the arguments have their results."""
        args, kwargs = _tree_map(_resolved, self._values)
        return function(*args, **kwargs)

    def _capture(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value._stored.check_open()
            self.uses.append(value._uses)
        elif isinstance(value, Launch):
            self.uses.append(value._fence.value_uses)
        elif isinstance(value, np.ndarray):
            value = value.copy()
            value.flags.writeable = False  # What was written to the copy would be lost.
        return value


def _track_result(result: object, uses: PendingUses) -> None:
    """Make the tensors in a launch's result wait for later launches that take that result."""

    def share_uses(value: object) -> object:
        if isinstance(value, Tensor) and value._uses_as_result is value._uses:
            value._uses_as_result = uses
        return value

    _tree_map(share_uses, result)


def _resolved(value: Any) -> Any:
    if not isinstance(value, Launch):
        return value
    value._fence.wait()  # It was queued earlier, so this cannot deadlock.
    return value.result()


def _tree_map(change: Callable[[Any], Any], value: Any) -> Any:
    """A container keeps its class, such as OrderedDict, a tokeniser's UserDict or a NamedTuple."""
    if type(value) in (list, tuple):
        return type(value)(_tree_map(change, each) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_tree_map(change, each) for each in value)
    if not isinstance(value, dict | UserDict):
        return change(value)
    mapped = {key: _tree_map(change, each) for key, each in value.items()}
    if type(value) is dict:
        return mapped
    changed = {key: each for key, each in mapped.items() if each is not value[key]}
    own = copy(value) if changed else value
    for key, each in changed.items():
        own[key] = each
    return own
