"""A parallel `map` on short-lived threads.

ThreadPoolExecutor refuses work once the main thread has ended, when a stream may still have some.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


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
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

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
