"""Follows emulated element types through a model, whose graph has only the types of registers."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import onnx
from onnx.defs import OpSchema

from npu.compiler.frontend.context import TAKE_STRINGS, Types
from npu.compiler.frontend.tensors import emulated_type
from npu.compiler.ir.element_types import EmulatedType
from npu.errors import quoted

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# These never look at the elements that they move, except to compare them. So they take any type,
# and are as right for a string's index as for the string. The index of "" is zero, as padding is.
_DATA_MOVEMENT = frozenset(
    """
    CenterCropPad Compress Concat ConcatFromSequence DepthToSpace Equal Expand Flatten Gather
    GatherElements GatherND Identity If Loop OneHot OptionalGetElement OptionalHasElement Pad
    Reshape ReverseSequence Scan Scatter ScatterElements ScatterND SequenceAt SequenceConstruct
    SequenceErase SequenceInsert SequenceLength Shape Size Slice SpaceToDepth Split SplitToSequence
    Squeeze Tile Transpose Trilu Unsqueeze Where
    """.split()  # noqa: SIM905
)
_OF_SEQUENCES = ("Sequence", "Optional")


def check_inputs(name: str, node: onnx.NodeProto, schema: OpSchema | None, types: Types) -> None:
    """Rejects an operand that the operator `name` would take for the type of its registers."""
    if all(each is None or each.has_arithmetic for each in types):
        return
    reduces = any(x.name == "reduction" and x.s != b"none" for x in node.attribute)
    moves = name in _DATA_MOVEMENT and not reduces
    if EmulatedType.STRING in types and not (moves or name in TAKE_STRINGS):
        raise ValueError(
            "it is not supported for strings, which a model can only move, compare for equality "
            "and look up; do this step before or after the model"
        )
    if schema is None:
        return
    # Later opsets only add types, and exporters do not always raise the opset for them.
    formals = _formals(onnx.defs.get_schema(schema.name, domain=schema.domain).inputs)
    seen: dict[str, EmulatedType | None] = {}
    for formal, given, tensor in zip(formals, types, node.input, strict=False):
        if given and not (given.has_arithmetic or _allows(formal, given, moves)):
            raise ValueError(
                f"its input {quoted(tensor)} cannot be {given.name}; cast or dequantise it first"
            )
        is_tied = tensor and formal.is_homogeneous and not formal.type_str.startswith("tensor")
        if is_tied and seen.setdefault(formal.type_str, given) is not given:
            raise ValueError(f"its input {quoted(tensor)} must have the type of the others")


def output_types(
    node: onnx.NodeProto, schema: OpSchema | None, types: Types
) -> Iterable[EmulatedType | None]:
    """The emulated type of each output, which holds only if the output has that type's registers.

    An attribute may give the type. If none does, an output has the type of the inputs that share
    its type parameter, or else that of any input which is computed with.
    """
    defaults = [each.default_value for each in schema.attributes.values()] if schema else []
    for each in (*node.attribute, *defaults):
        if each.name in _TYPE_ATTRIBUTES and each.i:
            return repeat(emulated_type(each.i))
        if each.name == "value" and each.HasField("t"):
            return repeat(emulated_type(each.t.data_type))
    is_container = any(word in node.op_type for word in _OF_SEQUENCES)
    passes_any = is_container and node.op_type != "SequenceLength"
    otherwise = next((x for x in types if x and (x.has_arithmetic or passes_any)), None)
    if schema is None or not (any(types) and schema.outputs):
        return repeat(otherwise)
    if "stash_type" in schema.attributes:  # Statistics are FP32.
        otherwise = None
    operands = zip(_formals(schema.inputs), types, node.input, strict=False)
    inputs = [(formal.type_str, given) for formal, given, is_named in operands if is_named]
    found = []
    for output in schema.outputs:
        tied = [given for kind, given in inputs if kind == output.type_str] or [otherwise]
        found.append(next(filter(None, tied), None))
    return chain(found, repeat(found[-1]))  # The last output may be variadic.


def _formals(formals: Sequence[OpSchema.FormalParameter]) -> Iterable[OpSchema.FormalParameter]:
    """The last one may be variadic."""
    return chain(formals, repeat(formals[-1])) if formals else ()


def _allows(formal: OpSchema.FormalParameter, given: EmulatedType, moves: bool) -> bool:
    wanted = "string" if moves else given.onnx_name.lower()
    return any(f"({wanted})" in each for each in formal.types)
