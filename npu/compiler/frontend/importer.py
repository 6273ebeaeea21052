"""Walks an ONNX model's graphs and functions, and converts each node into primitives."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import NamedTuple

import onnx
from onnx import TensorProto

from npu.compiler.frontend import catalogue, functions, limits
from npu.compiler.frontend.context import OPERATORS, Context, Importer, Value
from npu.compiler.frontend.inputs import fed_inputs, model_inputs
from npu.compiler.frontend.tensors import (
    ExternalData,
    element_type,
    is_external,
    no_external_data,
    tensor_data,
)
from npu.compiler.frontend.topology import Consumers, NodeSorter
from npu.compiler.ir.custom_primitive import CustomOperator, outputs_of
from npu.compiler.ir.flow_builder import FlowBuilder, PartialGraph
from npu.compiler.ir.folding import literal
from npu.compiler.ir.graph import Graph, Node
from npu.errors import KernelError, ModelError, quoted
from npu.isa.dtypes import DType
from npu.isa.tile import Shape

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def import_model(
    model: onnx.ModelProto,
    external: ExternalData = no_external_data,
    shapes: Mapping[str, Shape] | None = None,
    watched: Sequence[str] = (),
    tracked: Sequence[str] = (),
    kernels: Sequence[CustomOperator] = (),
    tie_axes: bool = True,
) -> Graph:
    """`shapes` and `tie_axes` are as for `model_inputs`.

    The `watched` tensors become extra outputs, and those `tracked` go in `Graph.tensors`.
    """
    graph = model.graph
    custom = {each.operator: each for each in kernels}
    catalogue.check_supported(model, custom)
    limits.check_size(model)
    if not all(isinstance(info.name, str) for info in (*graph.input, *graph.output)):
        raise ModelError("the name of an input or output is not UTF-8")
    partial_graph = PartialGraph()
    opset = catalogue.opset_of(model.opset_import)
    local = functions.local_functions(model)
    scope = Scope(partial_graph, opset, Consumers(), local, custom, external)
    try:
        inputs = model_inputs(graph, shapes or {}, tie_axes)
        for name, node in inputs.items():
            builder = FlowBuilder(name, partial_graph)
            scope.values[name] = builder.cast(node, node.dtype.in_registers)
            scope.fp16[name] = node.dtype is DType.FP16
        scope.convert_graph(graph)
        outputs = scope.outputs(graph.output)
        for name in watched:
            outputs.setdefault(name, scope.tensor(name))
    except ValueError as error:
        raise ModelError(str(error)) from error
    tensors = {name: x for name in tracked if isinstance(x := scope.values.get(name), Node)}
    return replace(partial_graph.finish(list(inputs.values()), outputs), tensors=tensors)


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
    """A node's outputs, and whether the model makes each FP16."""

    values: Sequence[Value | None]
    fp16: Iterable[bool]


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
    fp16: "ChainMap[str, bool]" = field(default_factory=ChainMap)  # Whether each value is FP16.
    sorter: NodeSorter = field(default_factory=NodeSorter)

    def convert_graph(self, graph: onnx.GraphProto) -> None:
        if graph.sparse_initializer:
            raise ValueError("sparse initializers are not supported")
        for tensor in graph.initializer:
            with _error_context(f"initializer {quoted(tensor.name)}"):
                self.values[tensor.name] = self.constant(tensor, "")
            self.fp16[tensor.name] = tensor.data_type == onnx.TensorProto.FLOAT16
        consumers = Consumers(graph.node, [each.name for each in graph.output])
        replace(self, consumers=consumers)._convert_nodes(graph.node)

    def constant(self, proto: onnx.TensorProto, origin: str) -> Node:
        value = tensor_data(proto, self.external)
        if self.is_inlined and is_external(proto):
            self.counter.count_bytes(value.nbytes)
        return literal(value, element_type(proto.data_type).in_registers, origin)

    def outputs(self, infos: Sequence[onnx.ValueInfoProto]) -> dict[str, Node]:
        """The model's outputs, cast to their declared types."""
        builder = FlowBuilder("", self.partial_graph)
        tensors = builder.after_checks([self.tensor(info.name) for info in infos])
        pairs = zip(infos, tensors, strict=True)
        return {info.name: builder.cast(x, self._output_type(info, x)) for info, x in pairs}

    def tensor(self, name: str) -> Node:
        with _error_context(f"output {quoted(name)}"):
            if not isinstance(value := self._value(name), Node):
                raise ValueError("only tensors are supported")
            return value

    def _output_type(self, info: onnx.ValueInfoProto, x: Node) -> DType:
        is_fp16 = self.fp16.get(info.name, False)
        computed = DType.FP16 if x.dtype is DType.FP32 and is_fp16 else x.dtype
        with _error_context(f"output {quoted(info.name)}"):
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
            raise ValueError(f"no input, initializer or node defines {quoted(name)}")
        return value

    def _convert_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        limits.check_nesting(self.depth)
        for local_name, node in self.sorter.sorted(nodes, self.values):
            self.counter.count_node()
            origin = self.origin or self.prefix + local_name
            culprit = f"its {node.op_type}" if self.origin else f"node {quoted(origin)}"
            with _error_context(culprit if self.origin else f"{culprit} ({node.op_type})"):
                fp16 = [self.fp16.get(name, False) for name in node.input]
                results, fp16_results = self._convert(node, origin, self._operands(node), fp16)
                for position, name in enumerate(node.output):
                    if name and (position >= len(results) or results[position] is None):
                        raise ValueError(f"its output {quoted(name)} is not supported")
                    if name:
                        self.values[name] = results[position]
                self.fp16.update(x for x in zip(node.output, fp16_results, strict=False) if x[0])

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
        result = newest._convert(node, origin, operands, [False] * len(operands)).values[0]
        assert isinstance(result, Node)
        return result

    def _convert(
        self,
        node: onnx.NodeProto,
        origin: str,
        given: Sequence[Value | None],
        fp16: Sequence[bool],
    ) -> Results:
        """`fp16` says which of the node's inputs are FP16."""
        if kernel := self.kernels.get(catalogue.operator_name(node)):
            outputs = _call_kernel(kernel, node, origin, given)
            builder = FlowBuilder(origin, self.partial_graph)
            widened = [builder.cast(each, each.dtype.in_registers) for each in outputs]
            return Results(widened, [x.dtype is DType.FP16 for x in outputs])
        if local := self.functions.get(functions.key_of(node)):
            return replace(self, prefix=f"{origin}/")._inline(local, node, given, fp16)
        schema = None
        if (name := catalogue.operator_name(node)) == node.op_type:  # Other domains have no schema.
            schema = catalogue.checked_schema(node, self.opset)
            catalogue.check_operands(schema, given)
            if name not in OPERATORS:  # Like any operator, its body computes FP16 in FP32.
                body = functions.standard_body(schema, self.opset, node, given)
                values = replace(self, origin=origin)._inline(body, node, given, ()).values
                return Results(values, _fp16_outputs(node, schema, fp16))
        context = Context(node, origin, self, fp16)
        result = OPERATORS[name](context, *given)
        if unread := context.unread_attributes:
            raise ValueError(f"the attribute {quoted(min(unread))} is not supported")
        values = [result] if isinstance(result, Value) else result
        if (from_body := context.subgraph_fp16) is not None:
            return Results(values, from_body[len(from_body) - len(values) :])
        return Results(values, _fp16_outputs(node, schema, fp16))

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        operands: Sequence[Value | None],
        fp16: Sequence[bool],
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
            fp16=ChainMap(dict(zip(function.input, fp16, strict=False))),
            consumers=Consumers(nodes, function.output),
            sorter=NodeSorter(),  # Its cache must not keep this copy of the body alive.
            depth=self.depth + 1,
            is_inlined=True,
        )
        inner._convert_nodes(nodes)
        return Results(
            [inner.values.get(name) for name in function.output],
            [inner.fp16.get(name, False) for name in function.output],
        )

    def subgraph(
        self, origin: str, graph: onnx.GraphProto, arguments: Sequence[Node], fp16: Sequence[bool]
    ) -> tuple[list[Node], list[bool]]:
        """Its outputs, and which of them are FP16. `fp16` says which arguments are."""
        names = [info.name for info in fed_inputs(graph)]
        if len(names) != len(arguments):
            raise ValueError(f"its graph takes {len(names)} inputs, not {len(arguments)}")
        inner = replace(
            self,
            values=self.values.new_child(dict(zip(names, arguments, strict=True))),
            fp16=self.fp16.new_child(dict(zip(names, fp16, strict=True))),
            prefix=f"{origin}/",
            depth=self.depth + 1,
        )
        inner.convert_graph(graph)
        outputs = [inner._value(info.name) for info in graph.output]
        if len(tensors := [x for x in outputs if isinstance(x, Node)]) < len(outputs):
            raise ValueError("a sequence as an output of a branch or a loop is not supported")
        return tensors, [inner.fp16.get(info.name, False) for info in graph.output]


def _fp16_outputs(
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
