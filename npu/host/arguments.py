"""Captures a launch's arguments when it is queued, and resolves them when it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npu.host.events import Launch
from npu.runtime.eager.pending import PendingUses
from npu.runtime.eager.tensor import Tensor


class Arguments:
    """Tensors and launches are also found inside lists, tuples and dicts, such as input feeds."""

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


def track_result(result: object, uses: PendingUses) -> None:
    """Make the tensors in a launch's result wait for later launches that take that result."""

    def share_uses(value: object) -> None:
        if isinstance(value, Tensor) and value._uses_as_result is value._uses:
            value._uses_as_result = uses

    _tree_map(share_uses, result)


def _resolved(value: Any) -> Any:
    if not isinstance(value, Launch):
        return value
    value._fence.wait()  # It was queued earlier, so this cannot deadlock.
    return value.result()


def _tree_map(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_tree_map(change, each) for each in value)
    if type(value) is dict:
        return {key: _tree_map(change, each) for key, each in value.items()}
    return change(value)
