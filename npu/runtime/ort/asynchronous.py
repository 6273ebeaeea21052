"""Runs in the background, which report to a callback as those of ONNX Runtime's `run_async` do."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)

# Its arguments are the outputs, the caller's own data, and an error's text or else "".
Callback = Callable[[list[Any], Any, str], object]


def submit(run: Callable[[], list[Any]], callback: Callback, user_data: object) -> None:
    _pool().submit(_report, run, callback, user_data)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="npu-async")


os.register_at_fork(after_in_child=_pool.cache_clear)


def _report(run: Callable[[], list[Any]], callback: Callback, user_data: object) -> None:
    try:
        outputs, failure = run(), ""
    except Exception as error:  # The caller is waiting for the callback, whatever went wrong.
        outputs, failure = [], str(error) or repr(error)
    try:
        callback(outputs, user_data, failure)
    except Exception:
        logger.exception("the callback of run_async failed")
