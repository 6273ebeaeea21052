"""The table of converters, and the `Context` in which a converter turns a node into primitives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from npu.compiler.frontend.topology import Consumers
from npu.compiler.ir.flow_builder import FlowBuilder, PartialGraph
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence. Its length is known at compile time, so it does not exist at run time."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class ShapeOnly:
    """A tensor whose rank depends on the run. Only its `shape` is read, so only that is kept."""

    shape: Node


Value = Node | TensorList | ShapeOnly
Converter = Callable[..., Value | Sequence[Value]]
_C = TypeVar("_C", bound=Converter)

OPERATORS: dict[str, Converter] = {}


def operator(*names: str) -> Callable[[_C], _C]:
    """Register the decorated function as the converter of these operators."""

    def register(converter: _C) -> _C:
        OPERATORS.update(dict.fromkeys(names, converter))
        return converter

    return register


@dataclass(frozen=True)
class Importer(ABC):
    """What a context needs of the importer, which stands above the converters."""

    partial_graph: PartialGraph
    opset: int
    consumers: Consumers

    @abstractmethod
    def constant(self, proto: onnx.TensorProto, origin: str) -> Node: ...

    @abstractmethod
    def call(self, node: onnx.NodeProto, origin: str, operands: Sequence[Node | None]) -> Node: ...

    @abstractmethod
    def subgraph(
        self, origin: str, graph: onnx.GraphProto, arguments: Sequence[Node], fp16: Sequence[bool]
    ) -> tuple[list[Node], list[bool]]: ...


class Context(FlowBuilder):
    """A builder for one ONNX node, with its attributes. `fp16` says which inputs are FP16."""

    def __init__(
        self, node: onnx.NodeProto, origin: str, importer: Importer, fp16: Sequence[bool]
    ) -> None:
        super().__init__(origin, importer.partial_graph)
        self.op_type: str = node.op_type
        self.opset = importer.opset
        self.output_count = len(node.output)
        self.subgraph_fp16: list[bool] | None = None  # Which outputs of its subgraph are FP16.
        self._importer, self._fp16, self._output_names = importer, fp16, node.output
        self._attributes = {each.name: each for each in node.attribute}
        self.unread_attributes = set(self._attributes)

    def import_graph(self, graph: onnx.GraphProto, *arguments: Node) -> list[Node]:
        """Convert a subgraph that is one of the node's attributes, and return its outputs."""
        # A body's last inputs have the types of the node's last inputs.
        fp16 = [*[False] * len(arguments), *self._fp16][len(self._fp16) :]
        outputs, fp16_outputs = self._importer.subgraph(self.origin, graph, arguments, fp16)
        if self.subgraph_fp16 is None:  # As in `branch`, the first arm that converts decides.
            self.subgraph_fp16 = fp16_outputs
        return outputs

    def import_tensor(self, proto: onnx.TensorProto) -> Node:
        """Convert a tensor that is one of the node's attributes."""
        return self._importer.constant(proto, self.origin)

    def needs_elements(self, position: int) -> bool:
        """Whether the model reads more of this output than its shape."""
        names = self._output_names[position : position + 1]
        return any(map(self._importer.consumers.need_elements, names))

    def model_type(self, x: Node, position: int) -> DType:
        """The type that the model gives `x`, which is the input at `position`."""
        return DType.FP16 if x.dtype is DType.FP32 and self._fp16[position] else x.dtype

    def call(self, op_type: str, *operands: Node | None, **attributes: Any) -> Node:
        """Convert another ONNX operator, in the newest opset, and return its first output."""
        names = [f"x{number}" if each else "" for number, each in enumerate(operands)]
        node = onnx.helper.make_node(op_type, names, ["y"], **attributes)
        return self._importer.call(node, self.origin, operands)

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread_attributes.discard(name)
        if name not in self._attributes:
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        return value.decode() if isinstance(value, bytes) else value

    def required(self, name: str) -> Any:
        if name not in self._attributes:
            raise ValueError(f"the attribute {name} is missing")
        return self.attribute(name)

    def choice(self, name: str, default: str, *others: str) -> str:
        if (value := self.attribute(name, default)) not in (default, *others):
            raise ValueError(f"{name} must be one of {', '.join((default, *others))}")
        return str(value)

    def ignore(self, *names: str) -> None:
        """Mark attributes that cannot change an inference's result. Any other must be read."""
        self.unread_attributes.difference_update(names)

    def convert(self, x: Node, dtype: DType) -> Node:
        """A cast. A model's own FP16 tensors are rounded, then held as FP32 like any float."""
        return self.cast(self.cast(x, dtype), dtype.in_registers)

    def integers(self, x: Node, role: str) -> list[int]:
        if 0 in x.shape:
            return []
        if x.data is None or x.dtype.kind == "f":
            raise ValueError(f"{role} must be constant integers")
        return list(x.data.astype(np.int64).ravel().tolist())

    def axes(self, given: Node | None, rank: int) -> list[int] | None:
        """The non-negative `axes`, which newer opsets give as an input, older as an attribute."""
        axes = self.attribute("axes") if given is None else self.integers(given, "axes")
        return None if axes is None else [normal_axis(axis, rank) for axis in axes]

    def axis(self, default: int, rank: int) -> int:
        return normal_axis(self.attribute("axis", default), rank)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
