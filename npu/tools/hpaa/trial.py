"""Runs the real program, and finds which tensors it stores in FP16."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count

from npu.compiler.compiled import CompiledModel
from npu.compiler.from_onnx import optimised_graph
from npu.compiler.frontend.tensors import OnnxModel
from npu.compiler.ir.custom_primitive import CustomOperator
from npu.compiler.ir.graph import Graph
from npu.compiler.options import CompileOptions
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.errors import Fp16OverflowError, InputError, ModelError, quoted
from npu.hardware.access.holder import held_clusters
from npu.isa.dtypes import DType
from npu.isa.program import Totals
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.programs.executables import Executable, Variant, make_executable
from npu.tools.hpaa.report import Feeds


@dataclass(frozen=True)
class Trial:
    outputs: Sequence[Feeds]  # Of each run. One that overflowed has none.
    overflow: str | None  # The first node that overflowed.
    fp16_share: float | None  # Of the multiply-adds of its programs, if they have any.
    int8_share: float | None
    rounded: frozenset[str]  # The origins, in the `numbered` graph, of what it holds in FP16.


def numbered(graph: Graph) -> Graph:
    """Set each node's origin to its position, which identifies it through later passes."""
    numbers = map(str, count())
    return graph.rewrite(lambda node, inputs: replace(node, inputs=inputs, origin=next(numbers)))


def run_trial(graph: Graph, runs: Sequence[Feeds]) -> Trial:
    """`graph` has its precision, and is not yet packed."""
    compiled = CompiledModel(*pool_constants(pack_panels(graph)), "fp16")
    clusters = held_clusters(os.environ)[:1]
    programs: dict[Variant, Totals] = {}

    def make(variant: Variant) -> Executable:
        executable = make_executable(compiled, "jit", variant)
        programs[variant] = executable.totals
        return executable

    def make_in_fp32(variant: Variant) -> Executable:
        make(variant)
        return make_executable(compiled, "jit", variant._replace(half=False))

    outputs: list[Feeds] = []
    overflow = None
    with (
        closing(LoadTarget(clusters, strict_fp16=True).load(compiled, make)) as model,
        closing(LoadTarget(clusters).load(compiled, make_in_fp32)) as repeater,
    ):
        for feeds in runs:
            try:
                outputs.append(model.run(feeds))
            except Fp16OverflowError:
                outputs.append({})
                overflow = overflow or model.guard.overflowed_node
                if not graph.is_straight_line:  # The programs after that one are yet to be seen.
                    repeater.run(feeds)
    macs = sum(each.macs for each in programs.values())
    fp16_share = sum(each.fp16_macs for each in programs.values()) / macs if macs else None
    int8_share = sum(each.int8_macs for each in programs.values()) / macs if macs else None
    return Trial(outputs, overflow, fp16_share, int8_share, _rounded(numbered(graph)))


def reference_outputs(
    reference: OnnxModel, kernels: Sequence[CustomOperator], judged: Graph, runs: Sequence[Feeds]
) -> Sequence[Feeds]:
    """The outputs of each run of another model, which must have those that are `judged`."""
    shapes = {name: tensor.shape for name, tensor in runs[0].items()}
    try:
        graph = optimised_graph(reference, CompileOptions(shapes=shapes, kernels=tuple(kernels)))
        if missing := [name for name in judged.outputs if name not in graph.outputs]:
            raise InputError(f"it has no output {quoted(missing[0])}")
        return run_trial(graph, runs).outputs
    except (InputError, ModelError) as error:
        raise InputError(f"the reference model: {error}") from error


def _rounded(graph: Graph) -> frozenset[str]:
    weights = (x for x in graph.nodes if x.data is not None and DType.of(x.data) != x.dtype)
    return frozenset(x.origin for x in (*weights, *(x for x in graph.nodes if x.half)))
