"""I/O binding: the inputs and the outputs' places are named once, for any number of runs."""

import ctypes
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from npu.errors import InputError, quoted
from npu.isa.dtypes import Array
from npu.runtime.device.devices import Device, get_device
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.eager.handle import element_type as card_type
from npu.runtime.eager.tensor import Tensor
from npu.runtime.ort.values import CARD, HOST, Value, is_ort_value, overwrite, unwrapped

Run = Callable[[Sequence[str], Mapping[str, Any]], list[Any]]
# ONNX packs several of these in a byte, and NumPy does not.
_PACKED = ("int2", "uint2", "int4", "uint4", "float4", "float6")


class IOBinding:
    """Has the methods of ONNX Runtime's class of this name. It is for one thread at a time.

    What is bound is not copied: a run reads an input's buffer as it is then.
    """

    def __init__(self, inputs: Collection[str], outputs: Collection[str]) -> None:
        self._known = {"input": inputs, "output": outputs}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # A buffer, or HOST or a device for a new one each run.
        self._results: list[Value] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """It may also be an array, or a tensor of `npu.host`."""
        self._inputs[self._checked("input", name)] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The caller keeps the buffer alive, and answers for its size."""
        self.bind_ortvalue_input(name, _array_at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """It may also be an array, or a tensor of `npu.host`."""
        if not (isinstance(ortvalue, Tensor | np.ndarray) or is_ort_value(ortvalue)):
            raise InputError(
                f"output {quoted(name)}: expected an OrtValue, an array or a tensor, "
                f"not {type(ortvalue).__name__}"
            )
        self._bind_output(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = HOST,
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, each run makes a new value on "cpu", or on that device of "npu"."""
        if buffer_ptr is not None:
            self._bind_output(name, _array_at(buffer_ptr, device_type, element_type, shape))
        elif device_type in (HOST, CARD):
            self._bind_output(name, HOST if device_type == HOST else get_device(device_id))
        else:
            raise InputError(f'the device type is "{HOST}" or "{CARD}", not {quoted(device_type)}')

    def get_outputs(self) -> list[Value]:
        """The last run's outputs, in the order in which they were bound."""
        if self._results is None:
            raise InputError("these outputs have no values yet; call run_with_iobinding first")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(x.data) if x.is_tensor() else x.data for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """There is nothing to do: a run waits for the streams' work on its tensors."""

    def synchronize_outputs(self) -> None:
        """There is nothing to do: a run returns when its outputs are complete."""

    def _checked(self, kind: str, name: str) -> str:
        if name not in self._known[kind]:
            known = ", ".join(map(quoted, self._known[kind]))
            raise InputError(f"unknown {kind} {quoted(name)}: the model has {known}")
        return name

    def _bind_output(self, name: str, place: Any) -> None:
        self._outputs[self._checked("output", name)] = place

    def _run(self, run: Run) -> None:
        if not self._outputs:
            raise InputError("no output is bound; call bind_output for each one that you need")
        self._results = None
        places = {
            name: each.data if isinstance(each, Value) else each
            for name, each in self._outputs.items()
        }
        results = run(list(places), self._inputs)
        self._results = list(map(_placed, places, places.values(), results))


def _placed(name: str, place: Any, result: Any) -> Value:
    if isinstance(place, str):
        return Value(result.numpy() if isinstance(result, Tensor) else result)
    try:
        if isinstance(place, Device):
            if isinstance(result, Tensor) and result.device == place:
                return Value(result)
            if not isinstance(result, Tensor | np.ndarray):
                raise InputError(f'it is not a tensor, so bind it to "{HOST}"')
            place = Tensor(DeviceTensor(place._cluster, card_type(result.dtype), result.shape))
        overwrite(place, result)
    except InputError as error:
        raise InputError(f"output {quoted(name)}: {error}") from None
    return Value(unwrapped(place))


def _array_at(
    address: int,
    device_type: str,
    element_type: DTypeLike | int | None,
    shape: Sequence[int] | None,
) -> Array:
    """A view of the caller's memory. The type is NumPy's, or one of ONNX's codes."""
    if device_type != HOST:
        raise InputError(
            f'only memory of the "{HOST}" is bound by its address, not of {quoted(device_type)}; '
            "give a tensor of npu.host to bind_ortvalue_input or bind_ortvalue_output"
        )
    if element_type is None or shape is None:
        raise InputError("a buffer needs its element_type and its shape")
    try:
        if isinstance(element_type, int):
            from onnx.helper import tensor_dtype_to_np_dtype

            element_type = tensor_dtype_to_np_dtype(element_type)
        dtype, lengths = np.dtype(element_type), tuple(map(operator.index, shape))
        if dtype.kind in "OSU" or dtype.name.startswith(_PACKED):
            raise ValueError("its elements must be numbers of whole bytes; bind an array instead")
        if min(lengths, default=0) < 0:
            raise ValueError("a length is negative")
        if not (size_bytes := math.prod(lengths) * dtype.itemsize):
            return np.empty(lengths, dtype)
        if operator.index(address) <= 0:
            raise ValueError("its address is null")
        memory = (ctypes.c_char * size_bytes).from_address(operator.index(address))
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"cannot bind a buffer of {element_type} {shape}: {error}") from None
    return np.frombuffer(memoryview(memory), dtype).reshape(lengths)
