"""The table of ONNX operators, and what the function for one operator is given.

Adding an operator is one function: it takes a `Context`, then the node's inputs (None for one left
out), and returns its output or outputs. It raises ValueError for what it cannot do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import onnx

from npu.compiler.ir.flow_builder import FlowBuilder
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import Array, DType

if TYPE_CHECKING:
    from npu.compiler.frontend.importer import Scope


@dataclass(frozen=True)
class TensorList:
    """One of ONNX's sequences. The compiler must know its length, so no run ever sees one."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class ShapeOnly:
    """A tensor whose rank depends on the run. Only its `shape` is read, so only that is kept."""

    shape: Node


Value = Node | TensorList | ShapeOnly
Converter = Callable[..., Value | Sequence[Value]]
_C = TypeVar("_C", bound=Converter)

OPERATORS: dict[str, Converter] = {}
# Made from our types, since some releases of onnx map BF16 and FP8 to other NumPy types.
_ELEMENT_TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(each.numpy): each for each in DType
}


def operator(*names: str) -> Callable[[_C], _C]:
    def register(converter: _C) -> _C:
        OPERATORS.update(dict.fromkeys(names, converter))
        return converter

    return register


def element_type(code: int) -> DType:
    """The type for one of ONNX's TensorProto codes."""
    if code not in _ELEMENT_TYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise ValueError(f"the element type {name} is not supported")
    return _ELEMENT_TYPES[code]


def tensor_data(proto: onnx.TensorProto) -> tuple[Array, DType]:
    """Its elements, and the type that the graph holds them in."""
    dtype = element_type(proto.data_type)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file; give the model by its path")
    return onnx.numpy_helper.to_array(proto), dtype.in_registers


class Context(FlowBuilder):
    """One ONNX node, being converted. `halves` says which of its inputs the model makes FP16."""

    def __init__(
        self, node: onnx.NodeProto, origin: str, scope: "Scope", halves: Sequence[bool]
    ) -> None:
        super().__init__(origin, scope.workspace)
        self.op_type: str = node.op_type
        self.opset = scope.opset
        self.output_count = len(node.output)
        self.subgraph_halves: list[bool] | None = None  # For the outputs of the last one imported.
        self._scope, self._halves, self._output_names = scope, halves, node.output
        self._attributes = {each.name: each for each in node.attribute}
        self.unread_attributes = set(self._attributes)

    def import_graph(self, graph: onnx.GraphProto, arguments: Sequence[Node]) -> list[Value]:
        """The outputs of a graph that is one of its attributes."""
        # A body's last inputs have the types of the node's last inputs.
        halves = [*[False] * len(arguments), *self._halves][len(self._halves) :]
        values, self.subgraph_halves = self._scope.subgraph(self.origin, graph, arguments, halves)
        return values

    def needs_elements(self, position: int) -> bool:
        """Whether the model reads more of this output than its shape."""
        names = self._output_names[position : position + 1]
        return any(map(self._scope.readers.need_elements, names))

    def model_type(self, x: Node, position: int) -> DType:
        """The type that the model gives `x`, which is the input at `position`."""
        return DType.FP16 if x.dtype is DType.FP32 and self._halves[position] else x.dtype

    def call(self, op_type: str, *operands: Node | None, **attributes: Any) -> Node:
        """The first output of another operator, as the newest opset has it."""
        names = [f"x{number}" if each else "" for number, each in enumerate(operands)]
        node = onnx.helper.make_node(op_type, names, ["y"], **attributes)
        halves = [False] * len(operands)
        result = self._scope.newest.results(node, self.origin, operands, halves).values[0]
        assert isinstance(result, Node)
        return result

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

    def tensor(self, proto: onnx.TensorProto) -> Node:
        return self.constant(*tensor_data(proto))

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
        """`axes`, which newer opsets give as an input and older ones as an attribute."""
        axes = self.attribute("axes") if given is None else self.integers(given, "axes")
        return None if axes is None else [normal_axis(axis, rank) for axis in axes]

    def axis(self, default: int, rank: int) -> int:
        return normal_axis(self.attribute("axis", default), rank)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
