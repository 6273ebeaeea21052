"""From an ONNX decoder with a KV cache to a compiled model, whose graph is a decoder's step."""

from collections.abc import Mapping
from dataclasses import replace

from npu.compiler.compiled import CompiledModel
from npu.compiler.from_checkpoint import check_options, compile_step
from npu.compiler.from_onnx import simplified, weights_in
from npu.compiler.frontend.tensors import OnnxModel
from npu.compiler.ir.constants.narrow import Narrow
from npu.compiler.ir.folding import folding_limited
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Contract
from npu.compiler.names import node_operators
from npu.compiler.onnx_decoders.importer import import_decoder
from npu.compiler.options import CompileOptions
from npu.errors import InputError
from npu.isa.encodings import CodeType


def compile_onnx_decoder(
    model: OnnxModel, files: Mapping[str, bytes], options: CompileOptions
) -> CompiledModel:
    """`files` are its settings, such as config.json, by name."""
    check_options(options)
    with folding_limited(weights_in(model.proto.graph)):
        graph, decoder = import_decoder(model, files)
        graph = simplified(graph)
    if options.weights and _is_quantised(graph):
        raise InputError("its weights are quantised already; leave the weights option out")
    compiled = compile_step(graph, decoder, options)
    return replace(compiled, node_operators=node_operators(model.proto, compiled.graph))


def _is_quantised(graph: Graph) -> bool:
    matrices = [node.inputs[1] for node in graph.nodes if isinstance(node.op, Contract)]
    codes = (x.value.coded.kind for x in matrices if isinstance(x.value, Narrow))
    return any(x.dtype.kind != "f" for x in matrices) or any(x is not CodeType.BF16 for x in codes)
