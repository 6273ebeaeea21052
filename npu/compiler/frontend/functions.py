"""Function bodies: a model's local functions, and those by which ONNX defines some operators.

The importer inlines a call when it reaches it. The inliners of onnx and onnx-ir cannot take its
place: they drop the caller's name from the inlined nodes, which errors and `--keep-fp32` rely on,
and they do not inline a function whose opset differs from the model's.
"""

from collections.abc import Mapping, Sequence

import onnx
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from npu.compiler.frontend.context import Value
from npu.compiler.ir.graph import Node

Key = tuple[str, str, str]  # A function's domain, name and overload.


def local_functions(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def key_of(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def standard_body(
    schema: onnx.defs.OpSchema, opset: int, node: onnx.NodeProto, operands: Sequence[Value | None]
) -> onnx.FunctionProto:
    """ONNX's function body for this operator: that of `opset`, or else the oldest."""
    if not has_body(schema):
        raise ValueError("this operator is not supported")
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = fixed or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((each for each in versions if each <= opset), default=min(versions))
    try:
        if fixed:
            data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        else:
            padded = [*operands, *[None] * (len(node.input) - len(operands))]
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, _without_omitted_inputs(node, padded), [_type(each) for each in padded]
            )
    except (RuntimeError, InferenceError, ValidationError) as error:
        raise ValueError(f"ONNX cannot expand it: {error}") from error
    body = onnx.FunctionProto.FromString(data)
    if not body.node:
        raise ValueError("ONNX does not define it for these operands and attributes")
    defaults = (each.default_value for each in schema.attributes.values())
    body.attribute_proto.extend(each for each in defaults if each.name)
    return body


def _without_omitted_inputs(node: onnx.NodeProto, operands: Sequence[Value | None]) -> bytes:
    """The serialised node, with an empty name for each input that its function was not given."""
    copy = onnx.NodeProto.FromString(node.SerializeToString())
    copy.input[:] = [name if x else "" for name, x in zip(node.input, operands, strict=True)]
    return bytes(copy.SerializeToString())


def _type(operand: Value | None) -> bytes:
    if not isinstance(operand, Node):
        return b""
    code = onnx.helper.np_dtype_to_tensor_dtype(operand.dtype.numpy)
    shape = [size if isinstance(size, int) else None for size in operand.shape]
    return bytes(onnx.helper.make_tensor_type_proto(code, shape).SerializeToString())


def attributes_of(
    function: onnx.FunctionProto, call: onnx.NodeProto
) -> dict[str, onnx.AttributeProto]:
    return {each.name: each for each in (*function.attribute_proto, *call.attribute)}


def with_attributes(function: onnx.FunctionProto, call: onnx.NodeProto) -> Sequence[onnx.NodeProto]:
    """The function's nodes, with attribute references resolved from the call or the defaults."""
    body = onnx.GraphProto(node=function.node)
    _substitute(body, attributes_of(function, call))
    return body.node


def _substitute(graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in graph.node:
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if not (reference := attribute.ref_attr_name):
                if attribute.HasField("g"):
                    _substitute(attribute.g, given)
            elif reference in given:
                name = attribute.name
                attribute.CopyFrom(given[reference])
                attribute.name = name
            else:
                del node.attribute[position]
