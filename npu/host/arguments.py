"""The arguments of a launch, from when it is queued until its turn."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npu.host.events import Launch
from npu.runtime.eager.pending import Uses
from npu.runtime.eager.tensor import Tensor


class Arguments:
    """Looks inside lists, tuples and dicts, as a session's inputs need."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.uses: list[Uses] = []
        self._values = _mapped(self._capture, (args, kwargs))

    def apply(self, function: Callable[..., Any]) -> Any:
        """Call it, on a stream, once the launches among the arguments have their results."""
        args, kwargs = _mapped(_resolved, self._values)
        return function(*args, **kwargs)

    def _capture(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value._stored.check_open()
            self.uses.append(value._uses)
        elif isinstance(value, Launch):
            self.uses.append(value._point.value_uses)
        elif isinstance(value, np.ndarray):
            value = value.copy()
            value.flags.writeable = False  # What was written to the copy would be lost.
        return value


def adopt(result: object, uses: Uses) -> None:
    """Make the tensors in a launch's result wait for the launches that were given that launch."""

    def share_uses(value: object) -> None:
        if isinstance(value, Tensor) and value._uses_as_result is value._uses:
            value._uses_as_result = uses

    _mapped(share_uses, result)


def _resolved(value: Any) -> Any:
    if not isinstance(value, Launch):
        return value
    value._point.wait()  # It was queued before its user was, so it cannot be waiting for that.
    return value.result()


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, each) for each in value)
    if type(value) is dict:
        return {key: _mapped(change, each) for key, each in value.items()}
    return change(value)
