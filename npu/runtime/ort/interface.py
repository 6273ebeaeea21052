"""A model's inputs, outputs and metadata, as ONNX Runtime reports them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from npu.compiler.description import Description, ModelMetadata, axes_of
from npu.compiler.ir.named_axes import Axes, Declared
from npu.errors import ModelError, quoted
from npu.runtime.deferred import overridable_inputs
from npu.runtime.load import RunnableModel
from npu.runtime.programs.signature import TensorInfo

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class NodeArg:
    """An input or output. An axis is its length, its name, or None; with no rank there are none."""

    name: str
    type: str  # Such as `tensor(float)`.
    shape: list[int | str | None]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[NodeArg]
    outputs: Sequence[NodeArg]
    metadata: ModelMetadata
    overridable: Sequence[NodeArg] = ()

    @classmethod
    def compiled(cls, model: RunnableModel, axes: Declared, said: Description) -> "Interface":
        return cls(
            [_named(info, axes.get(info.name)) for info in model.inputs],
            [_named(info, said.output_axes.get(info.name)) for info in model.outputs],
            said.metadata,
        )

    @classmethod
    def declared(
        cls, model: "onnx.ModelProto", loaded: RunnableModel | None, watched: Sequence[str]
    ) -> "Interface":
        """That of a deferred model. Only once it is `loaded` is more known than the file says."""
        from npu.compiler.frontend.inputs import fed_inputs

        said, outputs = Description.of(model), list(map(_declared, model.graph.output))
        if loaded:
            outputs = list(cls.compiled(loaded, {}, said).outputs)
        extra = dict.fromkeys(x for x in watched if all(x != each.name for each in outputs))
        return cls(
            list(map(_declared, fed_inputs(model.graph))),
            [*outputs, *(NodeArg(x, "tensor(undefined)", [], np.dtype(object)) for x in extra)],
            said.metadata,
            list(map(_declared, overridable_inputs(model))),
        )


def _named(info: TensorInfo, declared: Axes | None) -> NodeArg:
    """Axes that are not fixed get the file's names. Its lengths may be wrong, so ours stay."""
    shape = [] if info.labels else list(info.shape)
    if declared is not None and len(declared) == len(shape):
        pairs = zip(shape, declared, strict=True)
        shape = [x if isinstance(x, str) and not isinstance(own, int) else own for own, x in pairs]
    return NodeArg(info.name, info.type, shape, info.dtype)


def _declared(info: "onnx.ValueInfoProto") -> NodeArg:
    from onnx.helper import tensor_dtype_to_np_dtype

    try:
        code = info.type.tensor_type.elem_type
        dtype = tensor_dtype_to_np_dtype(code) if code else np.dtype(object)
        return NodeArg(info.name, _spelling(info.type), list(axes_of(info)), dtype)
    except (KeyError, ValueError):
        raise ModelError(f"the element type of {quoted(info.name)} is unknown") from None


def _spelling(kind: "onnx.TypeProto") -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_spelling(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({element_name(kind.map_type.key_type)},{_spelling(kind.map_type.value_type)})"
    return f"tensor({element_name(kind.tensor_type.elem_type)})"


def element_name(code: int) -> str:
    from onnx import TensorProto

    return str(TensorProto.DataType.Name(code)).lower()
