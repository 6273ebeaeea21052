"""A model's outputs, in the types that it declares."""

from typing import NamedTuple

import onnx

from npu.compiler.frontend.conversions import to_bits
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.edge import Labels
from npu.compiler.ir.element_types import EmulatedType
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType


class Output(NamedTuple):
    """With `labels`, callers get each row of the tensor as a map."""

    node: Node
    type: EmulatedType | None
    labels: Labels = ()


def model_output(b: Builder, info: onnx.ValueInfoProto, found: Output, has_kernels: bool) -> Output:
    """`found` is in the type of its registers, and the result in that of its memory."""
    x, code = found.node, info.type.tensor_type.elem_type
    if found.labels:
        return found
    computed = found.type or x.dtype
    declared = element_type(code) if code else computed
    # FP32 holds any 16-bit float. A kernel gets them as FP32, so its FP32 may stand for them.
    is_widened = declared is DType.FP32 and found.type and found.type.has_arithmetic
    is_half = isinstance(declared, EmulatedType) and declared.has_arithmetic
    if not (
        declared is computed or is_widened or (has_kernels and is_half and computed is DType.FP32)
    ):
        raise ValueError(
            f"it is declared {declared.name} but computed as {computed.name}; "
            "correct its declared type, or add a Cast"
        )
    if isinstance(declared, DType):
        return Output(x, None)
    return Output(to_bits(b, x, declared), declared)
