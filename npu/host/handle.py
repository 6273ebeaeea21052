"""A tensor as its user holds it: its DDR, and what streams have yet to do with it."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from npu.errors import CardFaultError, DeviceError, InputError
from npu.host.events import Failure, Uses
from npu.isa.dtypes import Array
from npu.isa.tile import Shape
from npu.runtime.device.clock import card_clock
from npu.runtime.device.devices import Device
from npu.runtime.device.tensor import DeviceTensor, download


def _operator(name: str, reflected: bool = False) -> Callable[..., "Tensor"]:
    def method(*operands: object) -> "Tensor":
        from npu.host.operators import run_operator  # It is made of tensors, and of onnx.

        return run_operator(name, operands[::-1] if reflected else operands, {})[0]

    return method


class Tensor:
    """An array in a device's DDR, which is freed by `close` or when nothing refers to it.

    `to_device`, `zeros`, operators and `InferenceSession.run_on_device` make them.
    """

    __array_ufunc__ = None  # So `array + tensor` is left to the card.

    def __init__(self, stored: DeviceTensor) -> None:
        if not isinstance(stored, DeviceTensor):
            raise InputError("tensors are made by to_device and zeros")
        self._stored = stored
        self._uses = Uses()
        self._uses_as_result = self._uses  # Those of the launch that made it, if one did.
        self._unwritten: Failure | None = None  # Of a stream that was to write it.

    @property
    def shape(self) -> Shape:
        return self._stored.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._stored.dtype.numpy

    @property
    def nbytes(self) -> int:
        return self._stored.size_bytes

    @property
    def device(self) -> Device:
        return Device(self._stored.cluster)

    def numpy(self) -> Array:
        """A copy on the host, once streams have done what they were given to do with it."""
        self._settle()
        return download(self._readable())

    def close(self) -> None:
        """Free its DDR, once streams have done what they were given to do with it."""
        self._settle()
        self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = ", closed" if self._stored.is_closed else ""
        return f"<Tensor {self._stored} on device {self.device.id}{closed}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor is on the card, so the host can have only a copy")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __reduce__(self) -> NoReturn:
        raise InputError("a tensor cannot be pickled or copied so; use its numpy(), or to_device")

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

    def _settle(self) -> None:
        # On a stream, the uses include the caller itself, and work that comes after it.
        if not card_clock.is_a_stream:
            self._uses.wait()
            self._uses_as_result.wait()

    def _readable(self) -> DeviceTensor:
        self._stored.check_open()
        if failure := self._unwritten:
            kind = CardFaultError if isinstance(failure.error, CardFaultError) else DeviceError
            raise kind(
                f"the tensor {self._stored} has no value, because the stream that was to write it "
                f"failed: {failure.error}"
            ) from failure.error
        if not card_clock.is_a_stream:  # One stream's failure must not stop another.
            self._uses.check()
            self._uses_as_result.check()
        return self._stored


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic | int | float | list | tuple)


def ready_feeds(feeds: Mapping[str, Tensor | Array]) -> dict[str, DeviceTensor | Array]:
    """For a run that starts now."""
    for each in feeds.values():
        if isinstance(each, Tensor):
            each._settle()
    return {name: x._readable() if isinstance(x, Tensor) else x for name, x in feeds.items()}
