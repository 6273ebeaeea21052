"""Blocking work that ends with the task that awaits it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from npu.cancellation import Cancellation

_T = TypeVar("_T")


async def run_cancellable(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call a function in a cancellation scope, which is cancelled if this task is.

    It gets a thread of its own, since a few slow downloads or compilations would fill a pool.
    """
    cancellation, outcome = Cancellation(), Future[_T]()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                with cancellation.scope():
                    outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=work, name="blocking", daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        cancellation.cancel()
