"""Shows a progress line on standard error for each long operation, and erases it afterwards."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from npu.progress import ReportProgress

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_S = 0.3  # Shorter work would only flicker.


class ProgressLines:
    """A listener for `npu.progress`, from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _display(self) -> "Progress":
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn("line"), TimeElapsedColumn()
        text = TextColumn("{task.description}", markup=False)
        console = Console(stderr=True)
        return Progress(*columns, text, console=console, transient=True, redirect_stdout=False)

    def _show(self) -> None:
        # If this thread, or the one that it starts, received SIGINT, a wait on the main thread
        # would not be interrupted.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._display.start()

    @contextmanager
    def __call__(self, what: str) -> Iterator[ReportProgress]:
        with self._lock:
            display = self._display
            task = display.add_task(what, total=None)
        timer = threading.Timer(_QUIET_S, self._show)
        timer.daemon = True
        try:
            timer.start()
            yield lambda how_far: display.update(task, description=f"{what}: {how_far}")
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()
            with self._lock:
                display.remove_task(task)
                if not display.task_ids and display.live.is_started:
                    display.stop()
