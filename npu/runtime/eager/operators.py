"""Eager ONNX operators: each call is compiled and run as a model of one node."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from npu.compiler.frontend.catalogue import NEWEST_OPSET, OLDEST_OPSET
from npu.compiler.options import CompileOptions
from npu.errors import InputError, quoted
from npu.isa.dtypes import Array
from npu.runtime.device.devices import get_device
from npu.runtime.device.tensor import DeviceTensor, cluster_of
from npu.runtime.eager.handle import TensorHandle, host_array, ready_feeds
from npu.runtime.execution.load_target import TransientModel
from npu.runtime.loading.models import open_model
from npu.runtime.programs.executables import check_executor

MAX_COMPILED = 128
# Shapes, axes and the like are short, and the compiler does best when it knows them.
_MAX_CONSTANT_SIZE = 64
_MAX_OUTPUTS = 4096
_VARIADIC = OpSchema.FormalParameterOption.Variadic
_NUMBER_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}

_Operand = TensorHandle | Array


def run_operator(
    name: str, operands: Sequence[object], keywords: Mapping[str, Any]
) -> list[DeviceTensor]:
    """`keywords` are the attributes, and `outputs`, `opset` and `executor`."""
    attributes = {key: value for key, value in keywords.items() if value is not None}
    executor, opset = attributes.pop("executor", "jit"), attributes.pop("opset", NEWEST_OPSET)
    check_executor(executor)
    schema = _schema(name, opset)
    names, feeds, constants = _classify_operands(schema, operands)
    count = _output_count(schema, attributes.pop("outputs", None), attributes, operands)
    node = helper.make_node(name, names, [f"output {n}" for n in range(count)], name)
    node.attribute.extend(_attribute(schema, *each) for each in sorted(attributes.items()))
    model = _compile(model_of_node(node, opset, feeds, constants), executor)
    ready = ready_feeds(feeds)
    cluster = cluster_of(ready.values()) or get_device()._cluster
    with model.loaded_on(cluster) as loaded:
        return list(loaded.run_on_device(ready).values())


@lru_cache(MAX_COMPILED)
def _compile(model: bytes, executor: str) -> TransientModel:
    """The precision fp32 converts nothing, so the operands' own types decide."""
    typed = onnx.shape_inference.infer_shapes(model)  # An untyped output of floats would be FP32.
    return TransientModel(open_model(typed, CompileOptions("fp32")), executor)


def _schema(name: str, opset: int) -> OpSchema:
    if type(opset) is not int or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InputError(f"opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset!r}")
    try:
        return onnx.defs.get_schema(name, opset)
    except onnx.defs.SchemaError:
        raise InputError(f"opset {opset} does not have {name}") from None


def _classify_operands(
    schema: OpSchema, operands: Sequence[object]
) -> tuple[list[str], dict[str, _Operand], dict[str, Array]]:
    """The node's input names, the operands fed at run time, and those compiled in as constants.

    A scalar beside a tensor, as in `x * 0.5`, is fed, since the next call may have another value.
    """
    if not schema.min_input <= len(operands) <= schema.max_input:
        takes = ", ".join(formal.name for formal in schema.inputs) or "none"
        raise InputError(f"{schema.name} got {len(operands)} operands; its inputs are {takes}")
    formals = [schema.inputs[min(n, len(schema.inputs) - 1)] for n in range(len(operands))]
    pairs = list(zip(formals, operands, strict=True))
    bound = {formal.type_str: x.dtype for formal, x in pairs if isinstance(x, TensorHandle)}
    if schema.name == "Pow" and "T1" in bound:  # The base of `2 ** x` takes the type of x.
        bound.setdefault("T", bound["T1"])
    floats = {formal.type_str: np.dtype(np.float32) for formal, x in pairs if type(x) is float}
    given = {formal.type_str: x.dtype for formal, x in pairs if isinstance(x, np.ndarray)}
    number_types = floats | given | bound
    names: list[str] = []
    feeds: dict[str, _Operand] = {}
    constants: dict[str, Array] = {}
    for position, (formal, operand) in enumerate(pairs):
        name = f"{formal.name}{position}" if formal.option == _VARIADIC else formal.name
        names.append("" if operand is None else name)
        if operand is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise InputError(f"{schema.name} needs its input {quoted(name)}")
            continue
        dtype = bound.get(formal.type_str)
        where = f"{schema.name}'s input {quoted(name)}"
        like = number_types.get(formal.type_str)
        value = _converted(operand, formal, like, where)
        if dtype is not None and formal.is_homogeneous and value.dtype != dtype:
            raise InputError(f"{where} is {value.dtype}, but another is {dtype}; Cast one of them")
        if isinstance(value, TensorHandle) or dtype is not None or value.size > _MAX_CONSTANT_SIZE:
            feeds[name] = value
        else:
            constants[name] = value
    return names, feeds, constants


def _converted(
    operand: object, formal: OpSchema.FormalParameter, dtype: np.dtype[Any] | None, where: str
) -> _Operand:
    """An array keeps its type. Python's numbers take `dtype`, or one that the input allows."""
    if isinstance(operand, TensorHandle):
        return operand
    found = host_array(operand)
    if hasattr(operand, "dtype"):
        return found
    if dtype is None:
        allowed = [np.dtype(each) for name, each in _NUMBER_TYPES.items() if name in formal.types]
        alike = (each for each in allowed if each.kind == found.dtype.kind and found.size)
        dtype = next(alike, allowed[-1] if len(allowed) == 1 or not found.size else None)
        if dtype is None or found.dtype.kind == "b":
            return found
    with np.errstate(all="ignore"):
        array = found.astype(dtype)
    kept = np.isfinite(array) == np.isfinite(found) if dtype.kind == "f" else array == found
    if not np.all(kept):
        raise InputError(f"{where} is {dtype}, which cannot hold {found[~kept][0]}")
    return array


def _output_count(
    schema: OpSchema, asked: object, attributes: Mapping[str, Any], operands: Sequence[Any]
) -> int:
    """By default, the number of required outputs, or of a Split's parts."""
    if asked is None and schema.name == "Split":
        lengths = operands[1] if len(operands) > 1 else attributes.get("split")
        asked = attributes.get("num_outputs") if lengths is None else np.size(lengths)
    least = max(schema.min_output, 1)
    if asked is None:
        return least
    if not isinstance(asked, int) or not least <= asked <= min(schema.max_output, _MAX_OUTPUTS):
        gives = ", ".join(formal.name for formal in schema.outputs)
        raise InputError(f"{schema.name} cannot give {asked!r} outputs; it gives {gives}")
    return asked


def _attribute(schema: OpSchema, name: str, value: Any) -> onnx.AttributeProto:
    """Convert to the declared type: `alpha=1` is a float, and `to=np.float16` an ONNX type."""
    if name not in schema.attributes:
        known = ", ".join(sorted(schema.attributes)) or "none"
        raise InputError(f"{schema.name} has no attribute {quoted(name)}; it has {known}")
    kind: Any = schema.attributes[name].type  # Its stubs do not say that it is an enum.
    try:
        if kind.name == "FLOAT":
            value = float(value)
        elif kind.name == "TENSOR":
            value = numpy_helper.from_array(host_array(value))
        elif kind.name == "INT" and isinstance(value, type | np.dtype | str):
            value = helper.np_dtype_to_tensor_dtype(np.dtype(value))
        attribute_type: Any = int(kind)
        return helper.make_attribute(name, value, attr_type=attribute_type)
    except (TypeError, ValueError, KeyError):
        raise InputError(
            f"{schema.name}'s attribute {quoted(name)} must be {kind.name}, not {value!r}"
        ) from None


def model_of_node(
    node: onnx.NodeProto, opset: int, feeds: Mapping[str, _Operand], constants: Mapping[str, Array]
) -> bytes:
    """It is serialised, so that it can be a cache key."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph([node], node.op_type, inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    return bytes(model.SerializeToString())
