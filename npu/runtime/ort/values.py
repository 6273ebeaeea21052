"""Values with the methods of ONNX Runtime's OrtValue, and the reading of that class's own."""

from typing import Any

import numpy as np

from npu.compiler.ir.element_types import described
from npu.errors import InputError
from npu.isa.dtypes import Array
from npu.runtime.device.tensor import transfer
from npu.runtime.eager.handle import ready_feeds
from npu.runtime.eager.tensor import Tensor
from npu.runtime.ort.interface import element_name

HOST, CARD = "cpu", "npu"  # ONNX Runtime's names of these kinds of device.


class Value:
    """An output, on the host or on the card. Any session takes it as an input.

    `data` is the array or the tensor of `npu.host`, or the list that a ZipMap gives.
    """

    def __init__(self, data: Any) -> None:
        self.data = data

    def numpy(self) -> Array:
        """The array itself, or a copy of what is on the card."""
        return np.asarray(self._tensor())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._tensor(), dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return int(np_dtype_to_tensor_dtype(self._tensor().dtype))

    def data_type(self) -> str:
        return f"tensor({element_name(self.element_type())})"

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().nbytes

    def device_name(self) -> str:
        return CARD if isinstance(self.data, Tensor) else HOST

    def data_ptr(self) -> int:
        if isinstance(tensor := self._tensor(), Tensor):
            raise InputError("a value on the card has no address on the host; bind it as it is")
        return int(tensor.ctypes.data)

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return isinstance(self.data, Tensor | np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        overwrite(self._tensor(), unwrapped(data))

    def _tensor(self) -> Tensor | Array:
        if not isinstance(self.data, Tensor | np.ndarray):
            raise InputError("this value is not a tensor; read its `data`")
        return self.data


def is_ort_value(value: object) -> bool:
    return hasattr(value, "is_tensor_sequence")


def unwrapped(value: Any) -> Any:
    """What a Value or an OrtValue holds. Anything else is returned as it is."""
    if isinstance(value, Value):
        return value.data
    if not is_ort_value(value):
        return value
    try:
        return value.numpy()
    except RuntimeError as error:
        raise InputError(f"cannot read this OrtValue ({error}); give a NumPy array") from None


def overwrite(target: Any, source: Tensor | Array) -> None:
    """Copy into an array, a tensor or an OrtValue of the same type and shape."""
    held = unwrapped(target)
    if not isinstance(source, Tensor | np.ndarray):
        raise InputError(f"a {type(source).__name__} cannot be copied into a buffer")
    if (held.dtype, held.shape) != (source.dtype, source.shape):
        wanted, got = (described(x.dtype, x.shape) for x in (held, source))
        raise InputError(f"the buffer is {wanted}, but its value is {got}")
    if isinstance(held, np.ndarray) and not held.flags.writeable:
        raise InputError("the buffer is a read-only array")
    if is_ort_value(target) and not isinstance(target, Value):
        target.update_inplace(np.asarray(source))  # Its `numpy` may have given a copy.
    elif isinstance(held, Tensor) or isinstance(source, Tensor):
        transfer(*ready_feeds({"target": held, "source": source}).values())
    else:
        held[...] = source
