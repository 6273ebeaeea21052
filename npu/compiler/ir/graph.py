"""Graphs of primitives. A graph is whatever its outputs reach, so it never holds dead code."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from functools import cache, cached_property

from npu.compiler.ir.constants.lazy import Tensor
from npu.compiler.ir.control import Control
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.primitives import (
    MAX_ELEMENTS,
    MAX_RANK,
    Constant,
    Elementwise,
    Input,
    Primitive,
    Type,
    View,
)
from npu.isa import dims
from npu.isa.dims import Dims, Symbolic
from npu.isa.dtypes import Array, DType

Op = Primitive | Control | Custom
_fields: Callable[[type], tuple[Field[object], ...]] = cache(fields)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An operation and the one tensor that it produces. `origin` names its ONNX node.

    An FP32 tensor that is `half` is rounded to FP16 and stored so, for all its readers.
    """

    op: Op
    inputs: tuple["Node", ...] = field(repr=False)
    dtype: DType
    shape: Dims
    origin: str
    half: bool

    @classmethod
    def make(
        cls, op: Op, inputs: tuple["Node", ...] = (), origin: str = "", half: bool = False
    ) -> "Node":
        """Raises ValueError if the operands do not suit the primitive."""
        dtype, shape = op.infer(*(each.type for each in inputs))
        if len(shape) > MAX_RANK:
            raise ValueError(f"a tensor would have {len(shape)} axes, and the limit is {MAX_RANK}")
        known = [size for size in shape if isinstance(size, int)]
        if min(known, default=0) < 0:
            raise ValueError(f"{list(shape)} is not a usable shape")
        if math.prod(filter(None, known)) > MAX_ELEMENTS:
            raise ValueError(f"{Type(dtype, shape)} is too large for any card")
        return cls(op, inputs, dtype, shape, origin, half and dtype is DType.FP32)

    def with_inputs(self, inputs: tuple["Node", ...]) -> "Node":
        if inputs == self.inputs:
            return self
        # Most rewrites keep the operands' types, and inference is much of a pass's time.
        if [(x.dtype, x.shape) for x in inputs] == [(x.dtype, x.shape) for x in self.inputs]:
            return Node(self.op, inputs, self.dtype, self.shape, self.origin, self.half)
        return Node.make(self.op, inputs, self.origin, self.half)

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    def stored_type(self, half: bool = True) -> DType:
        """Its type in memory. `half` is false for the FP32 retry of a run that overflowed FP16."""
        return DType.FP16 if self.half and half else self.dtype

    def as_input(self, name: str) -> "Node":
        """An input node that stands for it in a subgraph."""
        return Node.make(Input(name, self.dtype, self.shape), (), self.origin, self.half)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def function(self) -> str | None:
        """The function that it applies, if it is elementwise."""
        return self.op.function if isinstance(self.op, Elementwise) else None

    @property
    def value(self) -> Tensor | None:
        """Its elements, if it is a constant. Those of a weight are lazy until they are pooled."""
        return self.op.value if isinstance(self.op, Constant) else None

    @property
    def data(self) -> Array | None:
        """Its `value` as an array. That is for small constants, and for those that are pooled."""
        return self.op.data if isinstance(self.op, Constant) else None

    @property
    def symbols(self) -> set[str]:
        """The symbols in its primitive's attributes. Its operands' shapes may have others."""
        values = (getattr(self.op, each.name) for each in _fields(type(self.op)))
        flat = (x for value in values for x in (value if isinstance(value, tuple) else [value]))
        return {name for each in flat if isinstance(each, Symbolic) for name in dims.symbols(each)}


def with_sizes(op: Op, sizes: Mapping[str, dims.Dim]) -> Op:
    changes: dict[str, object] = {}
    for each in fields(op):
        value = getattr(op, each.name)
        if isinstance(value, dims.Symbolic):
            changes[each.name] = dims.substitute(value, sizes)
        elif isinstance(value, tuple):
            changes[each.name] = tuple(dims.substitute(x, sizes) for x in value)
    return replace(op, **changes) if changes else op  # type: ignore[arg-type]


def under_views(node: Node) -> Node:
    """What `node` is a view of, through any number of views; or else `node` itself."""
    while isinstance(node.op, View):
        node = node.inputs[0]
    return node


def in_order(
    roots: Iterable[Node], needs: Callable[[Node], Sequence[Node]], skipped: Container[Node] = ()
) -> list[Node]:
    """The roots and all that they need, in topological order. Raises ValueError on a cycle."""
    order: dict[Node, None] = {}
    opened: set[Node] = set()
    stack = [(node, False) for node in reversed(list(roots))]
    while stack:
        node, needs_done = stack.pop()
        if needs_done:
            order[node] = None
        elif node not in order and node not in skipped:
            if node in opened:
                raise ValueError("a node depends on itself")
            opened.add(node)
            stack.append((node, True))
            stack += [(each, False) for each in reversed(needs(node))]
    return list(order)


@dataclass(frozen=True)
class Graph:
    """`definitions` maps each data-dependent symbol to the node that gives it its value.

    `tensors` tracks some of the model's tensors through the passes, by name. Tracking is not a use,
    so it changes no result, and a tensor that a pass has eliminated is no longer among `nodes`.
    """

    inputs: tuple[Node, ...]
    outputs: Mapping[str, Node]
    definitions: Mapping[str, Node] = field(default_factory=dict)
    tensors: Mapping[str, Node] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, in topological order. The inputs come first, used or not."""
        roots = (*self.inputs, *self.definitions.values(), *self.outputs.values())
        return tuple(in_order(roots, lambda node: node.inputs))

    @cached_property
    def unused(self) -> list[Node]:
        """The nodes that only `tensors` reaches, in topological order."""
        used = set(self.nodes) if self.tensors else ()
        return in_order(self.tensors.values(), lambda node: node.inputs, used)

    @cached_property
    def first_control(self) -> Node | None:
        """The first node that the host executes, if there is one."""
        return next((node for node in self.nodes if isinstance(node.op, Control)), None)

    @property
    def is_straight_line(self) -> bool:
        """Whether it has no control flow, data-dependent shapes or random seeds."""
        return self.first_control is None

    @property
    def named_inputs(self) -> dict[str, Node]:
        return {node.op.name: node for node in self.inputs if isinstance(node.op, Input)}

    def has(self, kind: type[Op]) -> bool:
        return any(isinstance(node.op, kind) for node in self.nodes)

    def definitions_for(self, node: Node) -> list[Node]:
        """The other nodes that define symbols which it mentions."""
        names = sorted(node.symbols) if self.definitions else ()
        return [x for name in names if (x := self.definitions.get(name, node)) is not node]

    @cached_property
    def use_counts(self) -> Counter[Node]:
        """How often each node is an operand or an output."""
        operands = (each for node in self.nodes for each in node.inputs)
        return Counter([*operands, *self.outputs.values()])

    def rewrite(self, rule: Callable[[Node, tuple[Node, ...]], Node]) -> "Graph":
        """Replace each node, in topological order, by `rule(node, its operands' replacements)`.

        Each output keeps its stored type, because whoever reads it has already been told that type.
        """
        new: dict[Node, Node] = {}
        for node in (*self.nodes, *self.unused):
            new[node] = rule(node, tuple(new[each] for each in node.inputs))
        outputs = {name: _stored_like(node, new[node]) for name, node in self.outputs.items()}
        definitions = {name: new[node] for name, node in self.definitions.items()}
        tensors = {name: new[node] for name, node in self.tensors.items()}
        inputs = tuple(new[node] for node in self.inputs)
        return Graph(inputs, outputs, definitions, tensors)

    def lines(self) -> Iterator[str]:
        """A listing, such as `%4: FP16 [batch,10] = max(%2, %3)  ; 'relu'`."""
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        for node, name in names.items():
            stored = node.op.stored_type if isinstance(node.op, Constant) else node.stored_type()
            text = f"{name}: {Type(stored, node.shape)} = {_call_text(node, names)}"
            yield f"{text}  ; {node.origin!r}" if node.origin else text
        for output, node in self.outputs.items():
            yield f"output {output!r} = {names[node]}"

    def __str__(self) -> str:
        return "\n".join(self.lines())


def _stored_like(output: Node, replacement: Node) -> Node:
    """A no-op, such as a scan of one element, is replaced by its operand, which may be `half`."""
    if replacement.half == output.half:
        return replacement
    return Node.make(Elementwise("cast", output.dtype), (replacement,), output.origin, output.half)


def _call_text(node: Node, names: Mapping[Node, str]) -> str:
    arguments = [names[each] for each in node.inputs]
    if isinstance(node.op, Constant):
        arguments += [str(node.op.data.flat[0])] if node.op.value.size == 1 else []
    elif node.function is None:
        values = {each.name: getattr(node.op, each.name) for each in fields(node.op)}
        # The result's type already shows a `shape` or a `dtype`.
        hidden = {"shape", "dtype"} | (set() if values.get("encoding") else {"encoding"})
        arguments += [f"{k}={v!r}" for k, v in values.items() if k not in hidden]
    return f"{node.function or type(node.op).__name__.lower()}({', '.join(arguments)})"
