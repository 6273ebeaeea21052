"""Synthetic tensors for the inputs that a profile is not given."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from npu.errors import DeviceMemoryError, InputError, quoted
from npu.hardware.spec import format_size
from npu.isa.dtypes import Array
from npu.runtime.programs.signature import Signature


def synthetic_inputs(
    signature: Signature,
    given: Mapping[str, Array],
    shapes: Mapping[str, Sequence[int]],
    ddr_bytes: int,
) -> dict[str, Array]:
    """Floats lie between 0 and 1, and all else is one: that suits most masks, indices and roots."""
    if both := [name for name in shapes if name in given]:
        raise InputError(f"input {quoted(both[0])} has both a tensor and a shape; give only one")
    known = {**signature.fixed_shapes(), **shapes, **{k: v.shape for k, v in given.items()}}
    names = [info.name for info in signature.inputs]
    if known.keys() < set(names):
        info = next(info for info in signature.inputs if info.name not in known)
        raise InputError(f"input {quoted(info.name)} is {info}: give a tensor for it, or its shape")
    signature.check_shapes(known)
    wanted = [info for info in signature.inputs if info.name not in given]
    size_bytes = sum(math.prod(map(int, known[x.name])) * x.dtype.itemsize for x in wanted)
    if size_bytes > ddr_bytes:
        raise DeviceMemoryError(
            f"inputs of these shapes take {format_size(size_bytes)}, and a cluster has "
            f"{format_size(ddr_bytes)} of DDR; use a smaller batch"
        )
    random = np.random.default_rng(0)
    return {
        info.name: np.asarray(random.random(tuple(known[info.name]), np.float32), info.dtype)
        if info.dtype.kind == "f"
        else np.ones(known[info.name], info.dtype)
        for info in wanted
    }
