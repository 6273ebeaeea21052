"""The public tensor class, whose Python operators run ONNX operators on the card."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npu.runtime.eager.handle import TensorHandle


def _operator(name: str, reflected: bool = False) -> Callable[..., "Tensor"]:
    def method(*operands: object) -> "Tensor":
        from npu.runtime.eager.operators import run_operator  # Late, since it imports onnx.

        return Tensor(run_operator(name, operands[::-1] if reflected else operands, {})[0])

    return method


class Tensor(TensorHandle):
    """An array in a device's DDR, which is freed by `close` or when nothing refers to it.

    `to_device`, `zeros`, operators and `InferenceSession.run_on_device` make them.
    """

    __array_ufunc__ = None  # So `array + tensor` is left to the card.

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __neg__, __abs__ = _operator("Neg"), _operator("Abs")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __eq__(self, other: object) -> Any:
        return self._equal(other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self._equal(other)._not() if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__
    _equal, _not = _operator("Equal"), _operator("Not")


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic | int | float | list | tuple)
