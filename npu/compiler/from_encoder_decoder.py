"""From the ONNX files of an encoder-decoder model to its encoder, with companion graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from npu.compiler.compiled import CompiledModel
from npu.compiler.decoding.encoder_decoder import CROSS, STEP
from npu.compiler.from_onnx import compile_onnx, simplified, weights_in
from npu.compiler.frontend.tensors import OnnxModel
from npu.compiler.ir.folding import folding_limited
from npu.compiler.ir.graph import Graph
from npu.compiler.onnx_decoders.cross_attention import import_cross, import_step
from npu.compiler.options import DEFAULT_PRECISION, CompileOptions
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.compiler.passes.precision import narrow_exact_weights
from npu.errors import InputError, ModelError


def compile_encoder_decoder(
    encoder: OnnxModel, decoders: Sequence[OnnxModel], options: CompileOptions
) -> CompiledModel:
    """`decoders` are one merged, or those without and with a past. `options` are the encoder's."""
    if options.weights:
        raise InputError("an encoder-decoder's weights cannot be quantised; leave that option out")
    compiled = compile_onnx(encoder, options)
    hidden = next(iter(compiled.graph.outputs.values()), None)
    if not (hidden and hidden.rank == 3 and all(isinstance(x, int) for x in hidden.shape[1:])):
        raise ModelError("its encoder must give [batch, length, width], with a fixed length")
    first, with_past, shape = decoders[0], decoders[-1], (1, *hidden.shape[1:])
    companions = {
        CROSS: _compiled(first, partial(import_cross, first, with_past, shape)),
        STEP: _compiled(with_past, partial(import_step, with_past, shape)),
    }
    return replace(compiled, companions=companions)


def _compiled(model: OnnxModel, imported: Callable[[], Graph]) -> CompiledModel:
    with folding_limited(weights_in(model.proto.graph)):
        try:
            graph = simplified(imported())
        except ValueError as error:
            raise ModelError(f"its decoder cannot be used: {error}") from error
    graph, weights = pool_constants(pack_panels(narrow_exact_weights(graph)))
    return CompiledModel(graph, weights, DEFAULT_PRECISION)
