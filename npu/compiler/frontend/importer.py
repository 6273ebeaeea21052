"""From an ONNX model to a graph of primitives."""

import pkgutil
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import NamedTuple

import onnx

from npu.compiler.frontend import catalogue, functions, limits, ops
from npu.compiler.frontend.custom import call_kernel
from npu.compiler.frontend.halves import fp16_results
from npu.compiler.frontend.inputs import fed_inputs, model_inputs
from npu.compiler.frontend.operator import OPERATORS, Context, Value, element_type, tensor_data
from npu.compiler.frontend.readers import Readers
from npu.compiler.ir.custom_primitive import CustomOperator
from npu.compiler.ir.flow_builder import FlowBuilder, Workspace
from npu.compiler.ir.graph import Graph, Node
from npu.errors import ModelError, quoted
from npu.isa.dtypes import DType
from npu.isa.tile import Shape

for _module in pkgutil.iter_modules(ops.__path__):  # Each adds its operators to the table.
    import_module(f"{ops.__name__}.{_module.name}")


def import_model(
    model: onnx.ModelProto,
    shapes: Mapping[str, Shape] | None = None,
    watched: Sequence[str] = (),
    followed: Sequence[str] = (),
    kernels: Sequence[CustomOperator] = (),
    tie_axes: bool = True,
) -> Graph:
    """`shapes` and `tie_axes` are as for `model_inputs`.

    The tensors that are `watched` become further outputs, and those `followed` its `tensors`.
    """
    graph = model.graph
    custom = {each.operator: each for each in kernels}
    catalogue.refuse_unsupported(model, custom)
    limits.check_size(model)
    if not all(isinstance(info.name, str) for info in (*graph.input, *graph.output)):
        raise ModelError("the name of an input or output is not UTF-8")
    workspace = Workspace()
    opset = catalogue.opset_of(model.opset_import)
    local = functions.local_functions(model)
    scope = Scope(local, custom, workspace, limits.Tally(), opset, ChainMap())
    try:
        inputs = model_inputs(graph, shapes or {}, tie_axes)
        for name, node in inputs.items():
            scope.values[name] = FlowBuilder(name, workspace).cast(node, node.dtype.in_registers)
            scope.halves[name] = node.dtype is DType.FP16
        scope.convert_graph(graph)
        outputs = scope.outputs(graph.output)
        for name in watched:
            outputs.setdefault(name, scope.tensor(name))
    except ValueError as error:
        raise ModelError(str(error)) from error
    tensors = {name: x for name in followed if isinstance(x := scope.values.get(name), Node)}
    return replace(workspace.graph(list(inputs.values()), outputs), tensors=tensors)


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{culprit}: {error}") from error
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # What operands of the wrong count or rank, or attributes of the wrong kind, lead to.
        raise ValueError(f"{culprit} is malformed: {error}") from error


class Results(NamedTuple):
    """A node's outputs, and whether the model makes each FP16."""

    values: Sequence[Value | None]
    halves: Iterable[bool]


@dataclass(frozen=True)
class Scope:
    """The names of one graph or function. In one of ONNX's own, all nodes have one `origin`."""

    functions: Mapping[functions.Key, onnx.FunctionProto]
    kernels: Mapping[str, CustomOperator]
    workspace: Workspace
    tally: limits.Tally
    opset: int
    values: "ChainMap[str, Value | None]"
    prefix: str = ""
    origin: str = ""
    depth: int = 0
    halves: "ChainMap[str, bool]" = field(default_factory=ChainMap)  # Whether each value is FP16.
    readers: Readers = field(default_factory=Readers)

    def convert_graph(self, graph: onnx.GraphProto) -> None:
        if graph.sparse_initializer:
            raise ValueError("sparse initializers are not supported")
        builder = FlowBuilder("", self.workspace)
        for tensor in graph.initializer:
            with _blaming(f"initializer {quoted(tensor.name)}"):
                self.values[tensor.name] = builder.constant(*tensor_data(tensor))
            self.halves[tensor.name] = tensor.data_type == onnx.TensorProto.FLOAT16
        readers = Readers(graph.node, [each.name for each in graph.output])
        replace(self, readers=readers)._convert_nodes(graph.node)

    def outputs(self, infos: Sequence[onnx.ValueInfoProto]) -> dict[str, Node]:
        """The model's, in the types that it gives them."""
        builder = FlowBuilder("", self.workspace)
        tensors = builder.after_checks([self.tensor(info.name) for info in infos])
        pairs = zip(infos, tensors, strict=True)
        return {info.name: builder.cast(x, self._output_type(info, x)) for info, x in pairs}

    def tensor(self, name: str) -> Node:
        with _blaming(f"output {quoted(name)}"):
            if not isinstance(value := self._value(name), Node):
                raise ValueError("only tensors are supported")
            return value

    def _output_type(self, info: onnx.ValueInfoProto, x: Node) -> DType:
        is_half = self.halves.get(info.name, False)
        computed = DType.FP16 if x.dtype is DType.FP32 and is_half else x.dtype
        with _blaming(f"output {quoted(info.name)}"):
            code = info.type.tensor_type.elem_type
            declared = element_type(code) if code else computed
            # FP32 holds any FP16. A kernel gets FP16 as FP32, so its FP32 may stand for either.
            is_widened = computed.in_registers is declared
            is_from_kernel = bool(self.kernels) and computed is declared.in_registers
            if not (declared is computed or is_widened or is_from_kernel):
                raise ValueError(
                    f"it is declared {declared.name} but computed as {computed.name}; "
                    "correct its declared type, or add a Cast"
                )
            return declared

    def _value(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise ValueError(f"nothing before it defines {quoted(name)}")
        return value

    def _convert_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        limits.check_nesting(self.depth)
        for number, node in enumerate(nodes):
            self.tally.count_node()
            origin = self.origin or self.prefix + catalogue.node_name(node, number)
            culprit = f"its {node.op_type}" if self.origin else f"node {quoted(origin)}"
            with _blaming(culprit if self.origin else f"{culprit} ({node.op_type})"):
                halves = [self.halves.get(name, False) for name in node.input]
                results, halves_given = self.results(node, origin, self._operands(node), halves)
                for position, name in enumerate(node.output):
                    if name and (position >= len(results) or results[position] is None):
                        raise ValueError(f"its output {quoted(name)} is not supported")
                    if name:
                        self.values[name] = results[position]
                self.halves.update(x for x in zip(node.output, halves_given, strict=False) if x[0])

    def _operands(self, node: onnx.NodeProto) -> list[Value | None]:
        """A function's parameter that its caller left out has a name, but no value."""
        operands = [
            self.values.get(name) if not name or name in self.values else self._value(name)
            for name in node.input
        ]
        while operands and operands[-1] is None:
            operands.pop()
        return operands

    @property
    def newest(self) -> "Scope":
        return replace(self, opset=catalogue.NEWEST_OPSET, functions={})

    def results(
        self,
        node: onnx.NodeProto,
        origin: str,
        given: Sequence[Value | None],
        halves: Sequence[bool],
    ) -> Results:
        """`halves` says which of the node's inputs are FP16."""
        if kernel := self.kernels.get(catalogue.operator_name(node)):
            outputs = call_kernel(kernel, node, origin, given)
            builder = FlowBuilder(origin, self.workspace)
            widened = [builder.cast(each, each.dtype.in_registers) for each in outputs]
            return Results(widened, [x.dtype is DType.FP16 for x in outputs])
        if local := self.functions.get(functions.key_of(node)):
            return replace(self, prefix=f"{origin}/")._call(local, node, given, halves)
        schema = None
        if (name := catalogue.operator_name(node)) == node.op_type:  # Other domains have no schema.
            schema = catalogue.checked_schema(node, self.opset)
            catalogue.check_operands(schema, given)
            if name not in OPERATORS:  # Like any operator, its body computes FP16 in FP32.
                body = functions.standard_body(schema, self.opset, node, given)
                values = replace(self, origin=origin)._call(body, node, given, ()).values
                return Results(values, fp16_results(node, schema, halves))
        context = Context(node, origin, self, halves)
        result = OPERATORS[name](context, *given)
        if unread := context.unread_attributes:
            raise ValueError(f"the attribute {quoted(min(unread))} is not supported")
        values = [result] if isinstance(result, Value) else result
        if (from_body := context.subgraph_halves) is not None:
            return Results(values, from_body[len(from_body) - len(values) :])
        return Results(values, fp16_results(node, schema, halves))

    def _call(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        operands: Sequence[Value | None],
        halves: Sequence[bool],
    ) -> Results:
        if len(operands) > len(function.input):
            raise ValueError(f"it takes {len(function.input)} inputs, not {len(operands)}")
        self.tally.count_call(function, call)
        values = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        nodes = functions.with_attributes(function, call)
        inner = replace(
            self,
            opset=catalogue.opset_of(function.opset_import, self.opset),
            values=ChainMap(values),
            halves=ChainMap(dict(zip(function.input, halves, strict=False))),
            readers=Readers(nodes, function.output),
            depth=self.depth + 1,
        )
        inner._convert_nodes(nodes)
        return Results(
            [inner.values.get(name) for name in function.output],
            [inner.halves.get(name, False) for name in function.output],
        )

    def subgraph(
        self, origin: str, graph: onnx.GraphProto, arguments: Sequence[Node], halves: Sequence[bool]
    ) -> tuple[list[Value], list[bool]]:
        """Its outputs, and which of them are FP16. `halves` says so of the arguments."""
        names = [info.name for info in fed_inputs(graph)]
        if len(names) != len(arguments):
            raise ValueError(f"its graph takes {len(names)} inputs, not {len(arguments)}")
        inner = replace(
            self,
            values=self.values.new_child(dict(zip(names, arguments, strict=True))),
            halves=self.halves.new_child(dict(zip(names, halves, strict=True))),
            prefix=f"{origin}/",
            depth=self.depth + 1,
        )
        inner.convert_graph(graph)
        outputs = [info.name for info in graph.output]
        return list(map(inner._value, outputs)), [inner.halves.get(x, False) for x in outputs]
