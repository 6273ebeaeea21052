"""Allocates tensors and copies them, after checking the user's arguments."""

import operator
from collections.abc import Iterable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from npu.errors import InputError
from npu.host.streams import Stream, run_in_order
from npu.isa.dtypes import Array, tensor_type
from npu.runtime.device.devices import Device, get_device
from npu.runtime.device.tensor import DeviceTensor, transfer
from npu.runtime.device.watchdog import check_alive
from npu.runtime.eager.handle import element_type, host_array
from npu.runtime.eager.tensor import Tensor


def zeros(
    shape: int | Iterable[int], dtype: DTypeLike = "float32", device: Device | int | None = None
) -> Tensor:
    """A new buffer in DDR, on `device` or this thread's."""
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        lengths = None
    if lengths is None or any(length < 0 for length in lengths):
        raise InputError(f"{shape!r} is not a shape: expected whole numbers, none negative")
    cluster = get_device(device)._cluster
    check_alive(cluster)
    return Tensor(DeviceTensor(cluster, element_type(dtype), lengths))


def to_device(
    value: Tensor | ArrayLike, device: Device | int | None = None, *, stream: Stream | None = None
) -> Tensor:
    """A new tensor, on `device` or this thread's, with a copy of an array or of another tensor."""
    source = value if isinstance(value, Tensor) else host_array(value)
    cluster = get_device(device)._cluster
    target = Tensor(DeviceTensor(cluster, element_type(source.dtype), source.shape))
    try:
        copy(target, source, stream=stream)
    except BaseException:
        target.close()  # The traceback would keep it.
        raise
    return target


def copy(
    target: Tensor | Array, source: Tensor | ArrayLike, *, stream: Stream | None = None
) -> None:
    """Copy to a device, from one, or between any two. The types and the shapes must be equal.

    An array that is the source may be changed as soon as this returns. One that is the target of a
    copy on a stream is filled when the stream gets there.
    """
    if not isinstance(source, Tensor):
        if not isinstance(target, Tensor):
            raise InputError("a copy needs a tensor as its target, its source or both")
        source = host_array(source)
    if not isinstance(target, Tensor | np.ndarray):
        raise InputError(f"a copy's target is a tensor or an array, not {type(target).__name__}")
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise InputError("the target of the copy is a read-only array")
    if (expected := _type_of(target)) != (given := _type_of(source)):
        raise InputError(f"cannot copy {given} into {expected}: a copy converts nothing")
    if stream is not None and not isinstance(source, Tensor):
        source = source.copy()
    reads, writes = ([x] if isinstance(x, Tensor) else [] for x in (source, target))
    ends = (x._stored if isinstance(x, Tensor) else x for x in (target, source))
    run_in_order(partial(transfer, *ends), reads, writes, stream)


def _type_of(value: Tensor | Array) -> str:
    return tensor_type(element_type(value.dtype), value.shape)
