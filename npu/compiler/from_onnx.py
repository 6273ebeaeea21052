"""From an ONNX model to a compiled one: all the work that is the same for every input shape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx

from npu.compiler.compiled import CompiledModel
from npu.compiler.description import Description
from npu.compiler.frontend.importer import Imported, import_model
from npu.compiler.frontend.inputs import declared_axes
from npu.compiler.frontend.tensors import OnnxModel, is_external
from npu.compiler.general import General, unavailable
from npu.compiler.ir.constants.lazy import same_bits
from npu.compiler.ir.element_types import EmulatedType
from npu.compiler.ir.folding import folding_limited
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.named_axes import declared_by, known_shapes
from npu.compiler.ir.primitives import MAX_RANK
from npu.compiler.names import check_tensors, kept_in_fp32, node_operators, results_of
from npu.compiler.options import CompileOptions
from npu.compiler.passes.common_subexpressions import merge_common_subexpressions
from npu.compiler.passes.fold_batch_norms import fold_batch_norms
from npu.compiler.passes.pack_weights import constants_of, pack_panels, placed_in, pool_constants
from npu.compiler.passes.precision import narrow_exact_weights, round_to_fp16
from npu.compiler.passes.quantisation.dequantise import expand_dequantisations
from npu.compiler.passes.quantisation.quantise import product_ranges, quantise_products
from npu.compiler.passes.sink_views import sink_views
from npu.compiler.storage import graph_format
from npu.errors import InputError, ModelError, TiedAxesError, quoted
from npu.files import SourceReadError


def compile_onnx(model: OnnxModel, options: CompileOptions) -> CompiledModel:
    graph, edge = _usual_graph(model, options)
    return CompiledModel(
        *pool_constants(graph),
        options.chosen_precision,
        level=options.chosen_level,
        declared={**declared_by(graph), **declared_axes(model.proto.graph)},
        node_operators=node_operators(model.proto, graph),
        edge=edge,
        description=Description.of(model.proto),
    )


def compiles_to(model: OnnxModel, options: CompileOptions, compiled: CompiledModel) -> bool:
    """Whether `compile_onnx` would give this graph and these weights. It makes no copy of them."""
    graph = _usual_graph(model, options).graph
    own, pooled = constants_of(graph), constants_of(compiled.graph).values()
    pairs = list(zip(own, pooled, strict=False))
    if len(own) != len(pooled) or not all(same_bits(own[x].value, y.value) for x, y in pairs):
        return False
    placed = placed_in(graph, compiled.weights, {node: each.address for node, each in pairs})
    return graph_format.encode(placed) == graph_format.encode(compiled.graph)


def _usual_graph(model: OnnxModel, options: CompileOptions) -> Imported:
    """Axes with one name are tied (see `general`), unless the model or its samples forbid that."""
    declared = declared_axes(model.proto.graph)
    options = replace(options, shapes=known_shapes(declared, options.shapes, options.lengths))
    try:
        return _packed_graph(model, options)
    except SourceReadError:
        raise
    except (ModelError, TiedAxesError) as error:
        names = [x for axes in declared.values() for x in set(axes) if isinstance(x, str)]
        if len(set(names)) == len(names):
            raise
        try:
            return _packed_graph(model, replace(options, tie_axes=False))
        except ModelError:
            raise error from None


def compile_general(model: OnnxModel, options: CompileOptions, tied: CompiledModel) -> General:
    """Compile with no axes tied. `tied` is what `compile_onnx` gave for the same arguments."""
    try:
        graph, edge = _packed_graph(model, replace(options, tie_axes=False))
        if edge != tied.edge:
            raise ModelError("its strings or labels would be others")
    except SourceReadError:
        raise
    except (ModelError, InputError) as error:
        raise ModelError(
            f"the model cannot be compiled with all its axes independent ({error}); "
            "export it with a different name for each of these axes"
        ) from error
    return General(*pool_constants(graph, (tied.graph, tied.weights)))


def with_general(model: OnnxModel, options: CompileOptions, tied: CompiledModel) -> CompiledModel:
    """`tied` with its general graph compiled now. If that fails, only runs that need it fail."""
    try:
        general = compile_general(model, options, tied)
    except SourceReadError:
        raise
    except ModelError as error:
        return replace(tied, make_general=partial(unavailable, str(error)))
    shared = general.weights[: len(tied.weights)]
    graph = placed_in(tied.graph, shared, {})
    return replace(tied, graph=graph, weights=shared, make_general=partial(General, *general))


def _packed_graph(model: OnnxModel, options: CompileOptions) -> Imported:
    precision = options.chosen_precision
    if precision == "int8" and not options.calibration:
        raise InputError(
            "int8 needs samples: make a .stcm file with `stc compile --precision int8 "
            "--calibration samples.npz`, and use that. An ONNX file that is quantised already "
            "runs in INT8 as it is: leave the precision out"
        )
    graph, edge = optimised(model, options, results_of(model.proto, set(options.keep_fp32)))
    if options.calibration:
        not_quantised = kept_in_fp32(model.proto, graph, replace(options, watch=()))
        observe = partial(options.calibration, edge=edge.of_inputs(graph))
        graph = quantise_products(graph, product_ranges(graph, observe, not_quantised))
    kept = kept_in_fp32(model.proto, graph, options)
    graph = replace(graph, tensors={})
    graph = narrow_exact_weights(graph) if precision == "fp32" else round_to_fp16(graph, kept)
    return Imported(pack_panels(graph), edge)


def optimised_graph(
    model: OnnxModel, options: CompileOptions, tracked: Sequence[str] = ()
) -> Graph:
    """As `optimised`, for tools that feed the graph directly and compare its outputs as numbers."""
    graph, edge = optimised(model, options, tracked)
    for name, kind in edge.types.items():
        if name in graph.named_inputs or kind is not EmulatedType.STRING:
            raise ModelError(
                f"{quoted(name)} is {kind.name}, which cannot be analysed as an input or output; "
                "export the model with FP32 or integers there"
            )
    return graph


def optimised(model: OnnxModel, options: CompileOptions, tracked: Sequence[str] = ()) -> Imported:
    """The graph before its precision is chosen, with the `tracked` tensors in `Graph.tensors`.

    Its weights are lazy, so it is of use only while the model's files are open.
    """
    check_tensors(model.proto, options.watch)
    with folding_limited(weights_in(model.proto.graph)):
        graph, edge = import_model(
            *model, options.shapes, options.watch, tracked, options.kernels, options.tie_axes
        )
        return Imported(simplified(graph), edge)


def simplified(graph: Graph) -> Graph:
    graph = merge_common_subexpressions(expand_dequantisations(graph))
    return merge_common_subexpressions(fold_batch_norms(sink_views(graph)))


def weights_in(graph: onnx.GraphProto) -> int:
    """The elements of its constants. The importer rejects an initializer that overstates them."""
    nodes = [node for node in graph.node if node.op_type == "Constant"]
    in_files = (each.t for node in nodes for each in node.attribute if is_external(each.t))
    stored = sum(math.prod(each.dims[:MAX_RANK]) for each in (*graph.initializer, *in_files))
    return stored + sum(node.ByteSize() for node in nodes)
