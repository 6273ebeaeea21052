"""Converts an ONNX decoder's graph with its inputs made from those of a step."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from npu.compiler.decoding import step
from npu.compiler.decoding.builder import StepBuilder
from npu.compiler.decoding.step import Decoder
from npu.compiler.frontend import catalogue
from npu.compiler.frontend.importer import Scope, model_scope
from npu.compiler.frontend.inputs import declared_axes, fed_inputs
from npu.compiler.frontend.tensors import OnnxModel, element_type, emulated_type
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Concat
from npu.compiler.onnx_decoders import checks, grouped_query
from npu.compiler.onnx_decoders.grouped_query import PagedGroups
from npu.compiler.onnx_decoders.interface import CONSTANT_INPUTS, Interface, interface_of
from npu.compiler.onnx_decoders.logit_rows import chosen_rows
from npu.compiler.onnx_decoders.padded_past import PaddedPast
from npu.errors import ModelError, quoted
from npu.isa import dims
from npu.isa.dtypes import DType


def import_decoder(model: OnnxModel, files: Mapping[str, bytes]) -> tuple[Graph, Decoder]:
    """`files` are its settings. Its weights are lazy, as those of any imported graph are."""
    interface = interface_of(model.proto.graph, files)
    builder = StepBuilder(len(interface.layers), interface.kv_heads, interface.head_size)
    scope = model_scope(*model)
    operators = (catalogue.operator_name(x) for x, _ in catalogue.operator_nodes(model.proto, ()))
    kind = PagedGroups if grouped_query.OPERATOR in operators else PaddedPast
    cache = kind(builder, interface)
    try:
        scope = replace(scope, converters=cache.converters)
        _feed(scope, model.proto.graph, interface, builder, cache)
        scope.convert_graph(model.proto.graph)
        logits = _logits(scope, interface.logits, builder)
        cache.finish(logits, _appended(scope, interface, cache))
    except ValueError as error:
        raise ModelError(str(error)) from error
    checks.check_sequences_are_apart(logits)
    graph, decoder = builder.finish(chosen_rows(builder, logits), cache.context_length)
    checks.check_straight_line(scope.partial_graph, graph.outputs[step.KV_CACHE])
    return graph, decoder


def _feed(
    scope: Scope,
    graph: onnx.GraphProto,
    interface: Interface,
    builder: StepBuilder,
    cache: PagedGroups | PaddedPast,
) -> None:
    b, axes = Builder("step"), declared_axes(graph)
    values = {interface.tokens: builder.tokens, interface.positions: builder.positions}
    values[interface.mask] = cache.mask
    for layer, past in zip(interface.layers, cache.pasts, strict=True):
        values.update(zip(layer.past, past, strict=True))
    for info in fed_inputs(graph):
        name, code = info.name, info.type.tensor_type.elem_type
        if name not in values:
            ones = (1,) * len(axes.get(name, ()))
            values[name] = b.constant(np.full(ones, CONSTANT_INPUTS[name]), DType.INT64)
        dtype, own = element_type(code).in_registers, values[name].dtype
        is_index = name in (interface.tokens, interface.positions)
        if (own is DType.FP32 and dtype is not own) or (is_index and dtype not in checks.INDICES):
            raise ValueError(f"its input {quoted(name)} may not be {element_type(code).name}")
        scope.define(name, b.cast(values[name], dtype), emulated_type(code))


def _logits(scope: Scope, name: str, builder: StepBuilder) -> Node:
    logits = scope.watched(name).node
    checks.check_straight_line(scope.partial_graph, logits)
    is_usable = logits.dtype is DType.FP32 and logits.rank == 3
    if not (is_usable and isinstance(logits.shape[2], int) and logits.shape[2] > 0):
        raise ValueError(
            f"its output {quoted(name)} must be floats of [batch, sequence, vocabulary], "
            f"not {logits.type}"
        )
    if dims.differ(dims.substitute(logits.shape[1], checks.TWO_TOKENS.sizes), 2):
        raise ValueError("it gives only the last token's logits; export it with those of all")
    return Builder(logits.origin).reshape(logits, (*builder.tokens.shape, logits.shape[2]))


def _appended(
    scope: Scope, interface: Interface, cache: PagedGroups | PaddedPast
) -> list[list[Node]]:
    """For each layer, the keys and the values that its `present` has after its past."""

    def new_part(name: str, past: Node) -> Node:
        present = _before_casts(scope.watched(name).node)
        parts = present.inputs if present.op == Concat(2) else ()
        if len(parts) != 2 or _before_casts(parts[0]) is not past:
            raise ValueError(
                f"its output {quoted(name)} is not its past with the new tokens appended, "
                "so it cannot be kept in a KV cache"
            )
        return Builder(present.origin).cast(parts[1], DType.FP32)

    pairs = zip(interface.layers, cache.pasts, strict=True)
    return [list(map(new_part, layer.present, past)) for layer, past in pairs]


def _before_casts(x: Node) -> Node:
    """A model may compute in another type of floats than its cache has."""
    while x.function == "cast" and x.dtype.kind == x.inputs[0].dtype.kind == "f":
        x = x.inputs[0]
    return x
