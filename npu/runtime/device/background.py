"""Work on other threads: a parallel `map`, and a stand-in for the main thread.

ThreadPoolExecutor refuses work once the main thread has ended, when a stream may still have some.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# A signal that another thread receives does not end the main thread's wait.
SIGNAL_POLL_S = 0.05


class Workers:
    """Daemon threads that call whatever is put in `tasks`."""

    def __init__(self, name: str) -> None:
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._name, self._count = name, 0

    def start(self, count: int) -> None:
        """Have at least this many. Only one thread at a time may call it."""
        while self._count < count:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._count += 1

    def _serve(self) -> None:
        while True:
            self.tasks.get()()


_stand_in = Workers("npu-main")
os.register_at_fork(after_in_child=partial(Workers.__init__, _stand_in, "npu-main"))


def run_interruptibly(work: Callable[[], _Result], stop: Callable[[], object]) -> _Result:
    """Keep the main thread out of native code, where Python cannot call a signal's handler.

    If a handler raises, as on Ctrl-C, this calls `stop` and waits for `work` to return.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    future = Future[_Result]()
    _stand_in.start(1)
    try:
        _stand_in.tasks.put(partial(copy_context().run, _complete, future, work))
        while not wait([future], SIGNAL_POLL_S).done:
            pass
        return future.result()
    finally:
        while not (future.cancel() or future.done()):
            with suppress(KeyboardInterrupt):
                stop()
                wait([future])


def _complete(future: Future[_Result], work: Callable[[], _Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


@contextmanager
def mapped_on_threads(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    count: int,
    name: str,
    stop: Callable[[], object] = lambda: None,
) -> Iterator[Iterator[_Result]]:
    """Leaving the block cancels the items that have not started, calls `stop`, and waits."""
    tasks = [(item, Future[_Result]()) for item in items]
    untaken = iter(tasks)  # A list's iterator gives each element to one thread.

    def work() -> None:
        for item, future in untaken:
            _complete(future, partial(function, item))

    threads = []
    try:
        for _ in range(count):
            (thread := threading.Thread(target=work, name=name)).start()
            threads.append(thread)
        yield (future.result() for _, future in tasks)
    finally:
        for _, future in tasks:
            future.cancel()
        stop()
        for thread in threads:
            thread.join()
