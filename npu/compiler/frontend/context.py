"""The table of converters, and the `Context` in which a converter turns a node into primitives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike

from npu.compiler.frontend.conversions import converted
from npu.compiler.frontend.topology import Consumers
from npu.compiler.frontend.vocabulary import Vocabulary
from npu.compiler.ir.edge import Labels
from npu.compiler.ir.element_types import ElementType, EmulatedType
from npu.compiler.ir.flow_builder import FlowBuilder, PartialGraph
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import Array, DType


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence. Its length is known at compile time, so it does not exist at run time."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class ShapeOnly:
    """A tensor whose rank depends on the run. Only its `shape` is read, so only that is kept."""

    shape: Node


@dataclass(frozen=True)
class LabelledScores:
    """An ONNX sequence of maps: a row of `scores` for each map. It can only be a model's output."""

    scores: Node
    labels: Labels


@dataclass(frozen=True)
class Strings:
    """What a converter returns for an output of strings: their indices in the vocabulary."""

    indices: Node


Value = Node | TensorList | ShapeOnly | LabelledScores
# For each of a list of values, the type that the model gives it, if the registers have another.
Types = Sequence[EmulatedType | None]
Converter = Callable[..., Value | Strings | Sequence[Value | Strings]]
_C = TypeVar("_C", bound=Converter)

OPERATORS: dict[str, Converter] = {}
TAKE_STRINGS: set[str] = set()


def operator(*names: str, strings: bool = False) -> Callable[[_C], _C]:
    """Register the decorated function as the converter of these operators.

    With `strings`, its inputs may be strings, which it gets as their indices in the vocabulary.
    """

    def register(converter: _C) -> _C:
        OPERATORS.update(dict.fromkeys(names, converter))
        TAKE_STRINGS.update(names if strings else ())
        return converter

    return register


@dataclass(frozen=True)
class Importer(ABC):
    """What a context needs of the importer, which stands above the converters."""

    partial_graph: PartialGraph
    opset: int
    consumers: Consumers
    domain_opsets: Mapping[str, int]
    vocabulary: Vocabulary

    @abstractmethod
    def constant(self, proto: onnx.TensorProto, origin: str) -> Node: ...

    @abstractmethod
    def call(self, node: onnx.NodeProto, origin: str, operands: Sequence[Node | None]) -> Node: ...

    @abstractmethod
    def subgraph(
        self, origin: str, graph: onnx.GraphProto, arguments: Sequence[Node], types: Types
    ) -> tuple[list[Node], Types]: ...


class Context(FlowBuilder):
    """A builder for one ONNX node, with its attributes. `types` are those of its inputs.

    `opset` is the version of the default domain, and `domain_opset` that of the node's own.
    """

    def __init__(self, node: onnx.NodeProto, origin: str, importer: Importer, types: Types) -> None:
        super().__init__(origin, importer.partial_graph)
        self.op_type: str = node.op_type
        self.opset = importer.opset
        self.domain_opset = (
            importer.domain_opsets.get(node.domain, 1) if node.domain else self.opset
        )
        self.output_count = len(node.output)
        self.subgraph_types: Types | None = None  # Those of its subgraph's outputs.
        self._importer, self._types, self._output_names = importer, types, node.output
        self._attributes = {each.name: each for each in node.attribute}
        self.unread_attributes = set(self._attributes)

    def import_graph(self, graph: onnx.GraphProto, *arguments: Node) -> list[Node]:
        """Convert a subgraph that is one of the node's attributes, and return its outputs."""
        # A body's last inputs have the types of the node's last inputs.
        types = [*[None] * len(arguments), *self._types][len(self._types) :]
        outputs, output_types = self._importer.subgraph(self.origin, graph, arguments, types)
        if self.subgraph_types is None:  # As in `branch`, the first arm that converts decides.
            self.subgraph_types = output_types
        return outputs

    def import_tensor(self, proto: onnx.TensorProto) -> Node:
        """Convert a tensor that is one of the node's attributes. Strings become their indices."""
        return self._importer.constant(proto, self.origin)

    def string_indices(self, values: ArrayLike) -> Array:
        """Their indices in the vocabulary. An input string that it lacks gets a negative index."""
        return self._importer.vocabulary.indices(values)

    def strings(self, values: ArrayLike) -> Node:
        """A constant of their `string_indices`."""
        return self.constant(self.string_indices(values), DType.INT64)

    def emulated_type(self, position: int) -> EmulatedType | None:
        """The type that the model gives the input at `position`, if the registers have another."""
        return self._types[position] if position < len(self._types) else None

    def is_string(self, position: int) -> bool:
        return self.emulated_type(position) is EmulatedType.STRING

    def needs_elements(self, position: int) -> bool:
        """Whether the model reads more of this output than its shape."""
        names = self._output_names[position : position + 1]
        return any(map(self._importer.consumers.need_elements, names))

    def model_type(self, x: Node, position: int) -> ElementType:
        """The type that the model gives `x`, which is the input at `position`."""
        emulated = self.emulated_type(position)
        return emulated if emulated and x.dtype is emulated.in_registers else x.dtype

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

    def convert(self, x: Node, to: ElementType) -> Node:
        """A cast. To FP16 or another emulated type, it rounds and gives that type's registers."""
        return converted(self, x, to)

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
