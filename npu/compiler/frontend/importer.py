"""Walks an ONNX model's graphs and functions, and converts each node into primitives."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx

from npu.compiler.frontend import catalogue, functions, limits, type_inference
from npu.compiler.frontend.context import (
    OPERATORS,
    Context,
    Converter,
    Importer,
    LabelledScores,
    Strings,
    Types,
    Value,
)
from npu.compiler.frontend.conversions import from_bits
from npu.compiler.frontend.inputs import fed_inputs, model_inputs
from npu.compiler.frontend.outputs import Output, model_output
from npu.compiler.frontend.tensors import (
    ExternalData,
    element_type,
    emulated_type,
    is_external,
    no_external_data,
    tensor_data,
)
from npu.compiler.frontend.topology import Consumers, NodeSorter
from npu.compiler.frontend.vocabulary import Vocabulary
from npu.compiler.ir.constants.lazy import whole
from npu.compiler.ir.constants.narrow import narrow_floats
from npu.compiler.ir.custom_primitive import CustomOperator, outputs_of
from npu.compiler.ir.edge import Edge
from npu.compiler.ir.element_types import EmulatedType
from npu.compiler.ir.flow_builder import FlowBuilder, PartialGraph
from npu.compiler.ir.folding import literal
from npu.compiler.ir.graph import Graph, Node
from npu.errors import KernelError, ModelError, quoted
from npu.isa.dtypes import DType
from npu.isa.tile import Shape


class Imported(NamedTuple):
    graph: Graph
    edge: Edge


def import_model(
    model: onnx.ModelProto,
    external: ExternalData = no_external_data,
    shapes: Mapping[str, Shape] | None = None,
    watched: Sequence[str] = (),
    tracked: Sequence[str] = (),
    kernels: Sequence[CustomOperator] = (),
    tie_axes: bool = True,
) -> Imported:
    """`shapes` and `tie_axes` are as for `model_inputs`.

    The `watched` tensors become extra outputs, and those `tracked` go in `Graph.tensors`.
    """
    graph, scope = model.graph, model_scope(model, external, kernels)
    partial_graph = scope.partial_graph
    try:
        inputs = model_inputs(graph, shapes or {}, tie_axes)
        types = {x.name: emulated_type(x.type.tensor_type.elem_type) for x in fed_inputs(graph)}
        for name, node in inputs.items():
            builder = FlowBuilder(name, partial_graph)
            emulated = types[name]
            scope.define(name, from_bits(builder, node, emulated) if emulated else node, emulated)
        scope.convert_graph(graph)
        outputs = scope.outputs(graph.output)
        for name in watched:
            if name not in outputs:
                outputs[name] = scope.watched(name)
    except ValueError as error:
        raise ModelError(str(error)) from error
    tensors = {name: x for name in tracked if isinstance(x := scope.values.get(name), Node)}
    result = partial_graph.finish(list(inputs.values()), {k: x.node for k, x in outputs.items()})
    return Imported(replace(result, tensors=tensors), _edge(types, outputs, scope.vocabulary))


def model_scope(
    model: onnx.ModelProto, external: ExternalData, kernels: Sequence[CustomOperator] = ()
) -> "Scope":
    """An empty scope for the model's graph, whose operators and size have been checked."""
    custom = {each.operator: each for each in kernels}
    catalogue.check_supported(model, custom)
    limits.check_size(model)
    if not all(isinstance(info.name, str) for info in (*model.graph.input, *model.graph.output)):
        raise ModelError("the name of an input or output is not UTF-8")
    opset, opsets = catalogue.opset_of(model.opset_import), _domain_opsets(model.opset_import)
    local = functions.local_functions(model)
    return Scope(PartialGraph(), opset, Consumers(), opsets, Vocabulary(), local, custom, external)


def _domain_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return dict(
        sorted((each.domain, each.version) for each in imports if isinstance(each.domain, str))
    )


def _edge(
    inputs: Mapping[str, EmulatedType | None], outputs: Mapping[str, Output], known: Vocabulary
) -> Edge:
    every = {**inputs, **{name: each.type for name, each in outputs.items()}}
    types = {name: x for name, x in every.items() if x and x is not EmulatedType.FP16}
    vocabulary = known.strings if EmulatedType.STRING in types.values() else ()
    return Edge(types, vocabulary, {name: x.labels for name, x in outputs.items() if x.labels})


@contextmanager
def _error_context(culprit: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{culprit}: {error}") from error
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # A converter raises these for operands of the wrong count or rank, or mistyped attributes.
        raise ValueError(f"{culprit} is malformed: {error}") from error


class Results(NamedTuple):
    """A node's outputs, and their emulated types."""

    values: Sequence[Value | None]
    types: Iterable[EmulatedType | None]


@dataclass(frozen=True)
class Scope(Importer):
    """The symbol table of one graph or function call, and the conversion of its nodes.

    A node's origin is its name after `prefix`, which names the calls and subgraphs around it.
    Inside one of ONNX's own function bodies, every node has the `origin` of the expanded node.
    """

    functions: Mapping[functions.Key, onnx.FunctionProto]
    kernels: Mapping[str, CustomOperator]
    external: ExternalData
    counter: limits.ExpansionCounter = field(default_factory=limits.ExpansionCounter)
    values: "ChainMap[str, Value | None]" = field(default_factory=ChainMap)
    prefix: str = ""
    origin: str = ""
    depth: int = 0
    is_inlined: bool = False
    types: "ChainMap[str, EmulatedType | None]" = field(default_factory=ChainMap)
    sorter: NodeSorter = field(default_factory=NodeSorter)
    converters: Mapping[str, Converter] = field(default_factory=dict)  # In place of the usual ones.

    def convert_graph(self, graph: onnx.GraphProto) -> None:
        if graph.sparse_initializer:
            raise ValueError("sparse initializers are not supported")
        for tensor in graph.initializer:
            with _error_context(f"initializer {quoted(tensor.name)}"):
                self.define(tensor.name, self.constant(tensor, ""), emulated_type(tensor.data_type))
        consumers = Consumers(graph.node, [each.name for each in graph.output])
        replace(self, consumers=consumers)._convert_nodes(graph.node)

    def define(self, name: str, value: Value | None, emulated: EmulatedType | None) -> None:
        is_other = isinstance(value, Node) and emulated and value.dtype is not emulated.in_registers
        self.values[name], self.types[name] = value, None if is_other else emulated

    def constant(self, proto: onnx.TensorProto, origin: str) -> Node:
        value = tensor_data(proto, self.external)
        if self.is_inlined and is_external(proto):
            self.counter.count_bytes(value.nbytes)
        if (kind := element_type(proto.data_type)) is EmulatedType.STRING:
            value = self.vocabulary.indices(whole(value))
        elif kind.in_registers is DType.FP32 and kind not in (DType.FP32, EmulatedType.FP16):
            value = narrow_floats(value)
        return literal(value, kind.in_registers, origin)

    def outputs(self, infos: Sequence[onnx.ValueInfoProto]) -> dict[str, Output]:
        """The model's outputs, in their declared types."""
        builder, outputs = FlowBuilder("", self.partial_graph), {}
        found = [self._output(info.name) for info in infos]
        tensors = builder.after_checks([each.node for each in found])
        for info, output, x in zip(infos, found, tensors, strict=True):
            with _error_context(f"output {quoted(info.name)}"):
                checked = output._replace(node=x)
                outputs[info.name] = model_output(builder, info, checked, bool(self.kernels))
        return outputs

    def watched(self, name: str) -> Output:
        """Numbers stay as the registers have them."""
        output = self._output(name)
        return output if output.type is EmulatedType.STRING else output._replace(type=None)

    def _output(self, name: str) -> Output:
        with _error_context(f"output {quoted(name)}"):
            if isinstance(value := self._value(name), LabelledScores):
                return Output(value.scores, None, value.labels)
            if not isinstance(value, Node):
                raise ValueError("only tensors are supported")
            return Output(value, self.types.get(name))

    def _value(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise ValueError(f"no input, initializer or node defines {quoted(name)}")
        return value

    def _convert_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        limits.check_nesting(self.depth)
        for local_name, node in self.sorter.sorted(nodes, self.values):
            self.counter.count_node()
            origin = self.origin or self.prefix + local_name
            culprit = f"its {node.op_type}" if self.origin else f"node {quoted(origin)}"
            with _error_context(culprit if self.origin else f"{culprit} ({node.op_type})"):
                types = [self.types.get(name) for name in node.input]
                results, result_types = self._convert(node, origin, self._operands(node), types)
                for position, name in enumerate(node.output):
                    if name and (position >= len(results) or results[position] is None):
                        raise ValueError(f"its output {quoted(name)} is not supported")
                for name, value, emulated in zip(node.output, results, result_types, strict=False):
                    if name:
                        self.define(name, value, emulated)

    def _operands(self, node: onnx.NodeProto) -> list[Value | None]:
        """An omitted input is None, as is a function's parameter that the caller omitted."""
        operands = [
            self.values.get(name) if not name or name in self.values else self._value(name)
            for name in node.input
        ]
        while operands and operands[-1] is None:
            operands.pop()
        return operands

    def call(self, node: onnx.NodeProto, origin: str, operands: Sequence[Node | None]) -> Node:
        """The first output of a node that a converter made, which is in the newest opset."""
        newest = replace(self, opset=catalogue.NEWEST_OPSET, functions={})
        result = newest._convert(node, origin, operands, [None] * len(operands)).values[0]
        assert isinstance(result, Node)
        return result

    def _convert(
        self,
        node: onnx.NodeProto,
        origin: str,
        given: Sequence[Value | None],
        types: Types,
    ) -> Results:
        """`types` are those of the node's inputs."""
        name = catalogue.operator_name(node)
        if name != "Identity" and any(isinstance(each, LabelledScores) for each in given):
            raise ValueError("what ZipMap gives can only be an output of the model")
        if kernel := self.kernels.get(name):
            if EmulatedType.STRING in types:
                raise ValueError("a kernel cannot take strings")
            outputs = _call_kernel(kernel, node, origin, given)
            builder = FlowBuilder(origin, self.partial_graph)
            widened = [builder.cast(each, each.dtype.in_registers) for each in outputs]
            halves = [EmulatedType.FP16 if x.dtype is DType.FP16 else None for x in outputs]
            return Results(widened, halves)
        if local := self.functions.get(functions.key_of(node)):
            return replace(self, prefix=f"{origin}/")._inline(local, node, given, types)
        if schema := self._schema(name, node):
            catalogue.check_operands(schema, given)
        type_inference.check_inputs(name, node, schema, types)
        inferred = type_inference.output_types(node, schema, types)
        if schema and name not in OPERATORS:  # Like any operator, its body computes FP16 in FP32.
            body = functions.standard_body(schema, self.opset, node, given)
            return Results(replace(self, origin=origin)._inline(body, node, given, ())[0], inferred)
        context = Context(node, origin, self, types)
        result = self.converters.get(name, OPERATORS[name])(context, *given)
        if unread := context.unread_attributes:
            raise ValueError(f"the attribute {quoted(min(unread))} is not supported")
        results = [result] if isinstance(result, Value | Strings) else result
        if (from_body := context.subgraph_types) is not None:
            inferred = from_body[len(from_body) - len(results) :]
        pairs = zip(results, inferred, strict=False)
        return Results(
            [x.indices if isinstance(x, Strings) else x for x in results],
            [EmulatedType.STRING if isinstance(x, Strings) else usual for x, usual in pairs],
        )

    def _schema(self, name: str, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        """Of the other domains, ONNX knows only a few, such as ai.onnx.ml."""
        if name == node.op_type:
            return catalogue.checked_schema(node, self.opset)
        version = min(max(self.domain_opsets.get(node.domain, 1), 1), catalogue.NEWEST_OPSET)
        with suppress(onnx.defs.SchemaError):
            return onnx.defs.get_schema(node.op_type, version, node.domain)
        return None

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        operands: Sequence[Value | None],
        types: Types,
    ) -> Results:
        if len(operands) > len(function.input):
            raise ValueError(f"it takes {len(function.input)} inputs, not {len(operands)}")
        self.counter.count_call(function, call)
        values = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        nodes = functions.with_attributes(function, call)
        inner = replace(
            self,
            opset=catalogue.opset_of(function.opset_import, self.opset),
            values=ChainMap(values),
            domain_opsets={**self.domain_opsets, **_domain_opsets(function.opset_import)},
            types=ChainMap(dict(zip(function.input, types, strict=False))),
            consumers=Consumers(nodes, function.output),
            sorter=NodeSorter(),  # Its cache must not keep this copy of the body alive.
            depth=self.depth + 1,
            is_inlined=True,
        )
        inner._convert_nodes(nodes)
        return Results(
            [inner.values.get(name) for name in function.output],
            [inner.types.get(name) for name in function.output],
        )

    def subgraph(
        self, origin: str, graph: onnx.GraphProto, arguments: Sequence[Node], types: Types
    ) -> tuple[list[Node], Types]:
        """Its outputs and their types, given the arguments and theirs."""
        names = [info.name for info in fed_inputs(graph)]
        if len(names) != len(arguments):
            raise ValueError(f"its graph takes {len(names)} inputs, not {len(arguments)}")
        inner = replace(
            self,
            values=self.values.new_child(dict(zip(names, arguments, strict=True))),
            types=self.types.new_child(dict(zip(names, types, strict=True))),
            prefix=f"{origin}/",
            depth=self.depth + 1,
        )
        inner.convert_graph(graph)
        outputs = [inner._value(info.name) for info in graph.output]
        if len(tensors := [x for x in outputs if isinstance(x, Node)]) < len(outputs):
            raise ValueError("a sequence as an output of a branch or a loop is not supported")
        return tensors, [inner.types.get(info.name) for info in graph.output]


def _call_kernel(
    kernel: CustomOperator, node: onnx.NodeProto, origin: str, given: Sequence[Value | None]
) -> list[Node]:
    operands = tuple(each for each in given if isinstance(each, Node))
    if len(operands) < len(given):
        raise ValueError("a kernel takes only tensors, and none may be left out")
    attributes = {each.name: _attribute(each) for each in node.attribute}
    try:
        definition = kernel._define([each.type for each in operands], attributes)
    except KernelError as error:
        raise KernelError(f"{error} (node {quoted(origin)})") from error.__cause__
    return [Node.make(op, operands, origin) for op in outputs_of(definition)]


def _attribute(attribute: onnx.AttributeProto) -> object:
    def plain(value: object) -> object:
        if not isinstance(value, int | float | bytes):
            raise ValueError(
                f"a kernel's attributes are numbers, text or lists of them, so make "
                f"{quoted(attribute.name)} an input"
            )
        return value.decode() if isinstance(value, bytes) else value

    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)
