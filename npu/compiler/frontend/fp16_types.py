"""Type inference for FP16. The graph holds FP16 tensors as FP32, so the importer tracks them."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import onnx
from onnx import TensorProto

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def fp16_outputs(
    node: onnx.NodeProto, schema: onnx.defs.OpSchema | None, fp16_inputs: Sequence[bool]
) -> Iterable[bool]:
    """For each output, whether it is FP16 if a float. `fp16_inputs` has that for each input.

    An attribute may give the type. If none does, an output has the type of the inputs that share
    its type parameter, or else of any input.
    """
    defaults = [each.default_value for each in schema.attributes.values()] if schema else []
    for each in (*node.attribute, *defaults):
        if each.name in _TYPE_ATTRIBUTES and each.i:
            return repeat(each.i == TensorProto.FLOAT16)
        if each.HasField("t"):
            return repeat(each.t.data_type == TensorProto.FLOAT16)
    if schema is None:
        return repeat(any(fp16_inputs))
    operands = zip(schema.inputs, fp16_inputs, node.input, strict=False)
    inputs = [(formal.type_str, is_fp16) for formal, is_fp16, is_named in operands if is_named]
    otherwise = any(fp16_inputs) and "stash_type" not in schema.attributes  # Statistics are FP32.
    found = [
        any([is_fp16 for kind, is_fp16 in inputs if kind == output.type_str] or [otherwise])
        for output in schema.outputs
    ]
    return chain(found, repeat(found[-1]))  # The last output may be variadic.
