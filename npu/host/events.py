"""Events: points in a stream's work, which can be waited for and timed."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from npu.errors import DeviceError, InputError
from npu.runtime.device.clock import card_clock
from npu.runtime.eager.pending import Fence

_T = TypeVar("_T")


class Event:
    """What `Stream.record` returns. It is reached when all the work queued before it has ended."""

    def __init__(self, fence: Fence | None = None) -> None:
        if not isinstance(fence, Fence):
            raise InputError("events are made by a stream's record and launch")
        self._fence = fence

    def is_done(self) -> bool:
        """Whether `synchronize` would return, or raise, at once."""
        return self._fence.poll()

    def synchronize(self) -> None:
        """Wait until it is reached. Raises the error of the stream, if that had failed by then."""
        if not self.is_done():
            refuse_on_a_stream()
        self._fence.join()

    def host_ms_since(self, start: "Event") -> float:
        """Measured: the wall-clock time that the emulator took between the two. Waits for both."""
        self._synchronize_with(start)
        return (self._fence.host_ns - start._fence.host_ns) / 1e6

    def modelled_card_ms_since(self, start: "Event") -> float:
        """Modelled: the time that a real card would take between the two. Waits for both."""
        self._synchronize_with(start)
        return (self._fence.card_ns - start._fence.card_ns) / 1e6

    def _synchronize_with(self, start: "Event") -> None:
        checked_event(start).synchronize()
        self.synchronize()


class Launch(Event, Generic[_T]):
    """The event of a launched function's end, and a future that later launches can take."""

    def __init__(self, fence: Fence | None = None, pick: Callable[[Any], _T] = lambda x: x) -> None:
        super().__init__(fence)
        self._pick = pick

    def result(self) -> _T:
        """Synchronize, and return the function's result."""
        self.synchronize()
        return self._pick(self._fence.value)

    def __getitem__(self, key: Any) -> "Launch[Any]":
        """One of several results, such as a session's outputs. It does not wait."""
        pick: Callable[[Any], Any] = self._pick
        return Launch(self._fence, lambda value: pick(value)[key])

    def __iter__(self) -> NoReturn:  # Python would index it for ever.
        raise InputError("a launch cannot be unpacked; index it, or unpack its result()")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise InputError("a launch is not its result; use its result(), or pass it to a launch")


def checked_event(event: object) -> Event:
    if not isinstance(event, Event):
        raise InputError(f"expected an event from Stream.record, not {type(event).__name__}")
    return event


def refuse_on_a_stream() -> None:
    if card_clock.is_a_stream:
        raise DeviceError(
            "a launched function cannot wait for a stream, which may be waiting for it; "
            "use Stream.wait before Stream.launch"
        )
