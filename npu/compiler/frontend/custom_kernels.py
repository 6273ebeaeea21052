"""Converts a node that a user's custom kernel computes."""

from collections.abc import Sequence

import onnx

from npu.compiler.frontend.context import Value
from npu.compiler.ir.custom_primitive import CustomOperator, outputs_of
from npu.compiler.ir.graph import Node
from npu.errors import KernelError, quoted


def call_kernel(
    kernel: CustomOperator, node: onnx.NodeProto, origin: str, given: Sequence[Value | None]
) -> list[Node]:
    operands = tuple(each for each in given if isinstance(each, Node))
    if len(operands) < len(given):
        raise ValueError("a kernel takes only tensors, and none may be left out")
    attributes = {each.name: _attribute(each) for each in node.attribute}
    try:
        definition = kernel._define([each.type for each in operands], attributes)
    except KernelError as error:
        raise KernelError(f"{error} (node {quoted(origin)})") from error.__cause__
    return [Node.make(op, operands, origin) for op in outputs_of(definition)]


def _attribute(attribute: onnx.AttributeProto) -> object:
    def plain(value: object) -> object:
        if not isinstance(value, int | float | bytes):
            raise ValueError(
                f"a kernel's attributes are numbers, text or lists of them, so make "
                f"{quoted(attribute.name)} an input"
            )
        return value.decode() if isinstance(value, bytes) else value

    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)
