"""A user's handle to a tensor: its DDR, and the work that streams still have queued on it."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from npu.errors import CardFaultError, DeviceError, InputError
from npu.isa.dtypes import Array, DType
from npu.isa.tile import Shape
from npu.runtime.device.clock import card_clock
from npu.runtime.device.devices import Device
from npu.runtime.device.tensor import DeviceTensor, transfer
from npu.runtime.eager.pending import PendingUses, StreamFailure


class TensorHandle:
    """A `Tensor` without its arithmetic, which is built on this class."""

    def __init__(self, stored: DeviceTensor) -> None:
        if not isinstance(stored, DeviceTensor):
            raise InputError("tensors are made by to_device and zeros")
        self._stored = stored
        self._uses = PendingUses()
        self._uses_as_result = self._uses  # Those of the `Launch` that returned it, if any.
        self._write_failure: StreamFailure | None = None  # Of a copy on a stream.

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
        """Wait for the streams' queued work on the tensor, and copy it to the host."""
        self._wait_for_streams()
        stored = self._readable()
        transfer(array := np.empty(self.shape, self.dtype), stored)
        return array

    def close(self) -> None:
        """Wait for the streams' queued work on the tensor, and free its DDR."""
        self._wait_for_streams()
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
        raise InputError("a tensor cannot be pickled or deep-copied; use its numpy(), or to_device")

    def _wait_for_streams(self) -> None:
        # On a stream, the uses include the caller itself, and work that comes after it.
        if not card_clock.is_a_stream:
            self._uses.wait()
            self._uses_as_result.wait()

    def _readable(self) -> DeviceTensor:
        self._stored.check_open()
        if failure := self._write_failure:
            kind = CardFaultError if isinstance(failure.error, CardFaultError) else DeviceError
            raise kind(
                f"the tensor {self._stored} has no value, because the stream that was to write it "
                f"failed: {failure.error}"
            ) from failure.error
        if not card_clock.is_a_stream:  # One stream's failure must not stop another.
            self._uses.check()
            self._uses_as_result.check()
        return self._stored


def ready_feeds(feeds: Mapping[str, TensorHandle | Array]) -> dict[str, DeviceTensor | Array]:
    """Wait for the streams' queued work on these inputs, and unwrap them for a run."""
    for each in feeds.values():
        if isinstance(each, TensorHandle):
            each._wait_for_streams()
    return {name: x._readable() if isinstance(x, TensorHandle) else x for name, x in feeds.items()}


def host_array(value: object) -> Array:
    """Convert to an array of a type that the card has, in the host's byte order."""
    if isinstance(value, list | tuple) and any(isinstance(each, TensorHandle) for each in value):
        raise InputError("expected one tensor or array, not a list of tensors; pass each by itself")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"cannot make an array of this {type(value).__name__}: {error}") from None
    return array.astype(element_type(array.dtype).numpy, copy=False)


def element_type(dtype: DTypeLike) -> DType:
    try:
        return DType(np.dtype(dtype).name)
    except (TypeError, ValueError):
        raise InputError(f"the card has no type {dtype}; use one of {', '.join(DType)}") from None
