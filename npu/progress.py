"""Progress reports from long operations. `stc` shows them at a terminal; others ignore them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

# Takes how far the work has come, such as "12 of 50".
ReportProgress = Callable[[str], object]
Listener = Callable[[str], AbstractContextManager[ReportProgress]]

_listeners: list[Listener] = []


def working_on(what: str) -> AbstractContextManager[ReportProgress]:
    """Report a long operation. It must not write to stdout, which may be the same terminal."""
    return _listeners[-1](what) if _listeners else nullcontext(lambda _: None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
