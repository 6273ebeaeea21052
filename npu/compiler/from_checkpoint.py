"""From a Hugging Face checkpoint to a compiled model, whose graph is a decoder's step."""

from collections.abc import Sequence

from npu.compiler.compiled import CompiledModel
from npu.compiler.decoding.step import Decoder
from npu.compiler.frontend.checkpoints.importer import import_checkpoint
from npu.compiler.frontend.checkpoints.safetensors import Shard
from npu.compiler.ir.graph import Graph
from npu.compiler.options import DEFAULT_LEVEL, DEFAULT_PRECISION, CompileOptions
from npu.compiler.passes.common_subexpressions import merge_common_subexpressions
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.compiler.passes.precision import narrow_exact_weights
from npu.compiler.passes.quantisation.narrow_tables import gather_codes
from npu.compiler.passes.quantisation.round_weights import round_weights
from npu.errors import InputError


def compile_checkpoint(
    config: bytes, shards: Sequence[Shard], options: CompileOptions
) -> CompiledModel:
    """`config` is the content of config.json, and `shards` are the safetensors files."""
    check_options(options)
    return compile_step(*import_checkpoint(config, shards), options)


def compile_step(graph: Graph, decoder: Decoder, options: CompileOptions) -> CompiledModel:
    if options.weights:
        graph = round_weights(graph, options.weights)
    graph = merge_common_subexpressions(gather_codes(graph))
    graph, weights = pool_constants(pack_panels(narrow_exact_weights(graph)))
    return CompiledModel(
        graph,
        weights,
        DEFAULT_PRECISION,
        # For the profiler, `layers.3.mlp` is one of the operator `mlp`.
        node_operators={x.origin: x.origin.rpartition(".")[2] for x in graph.nodes if x.origin},
        decoder=decoder,
    )


def check_options(options: CompileOptions) -> None:
    if options.precision not in (None, DEFAULT_PRECISION):
        raise InputError(
            f"a language model computes in {DEFAULT_PRECISION}, not {options.precision}; "
            "to quantise it, use `--weights int8` or `int4`"
        )
    given = {
        "keeping nodes in FP32": options.keep_fp32,
        "lowering the optimisation level": options.chosen_level != DEFAULT_LEVEL,
        "watching tensors": options.watch,
        "giving shapes or lengths": options.shapes or options.lengths,
        "using custom kernels": options.kernels,
        "untying axes": not options.tie_axes,
    }
    if refused := next((what for what, is_given in given.items() if is_given), None):
        raise InputError(f"{refused} is not for language models; leave that option out")
