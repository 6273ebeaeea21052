"""From a compiled graph to the scheduled program for one set of input shapes and one card."""

from collections.abc import Mapping
from functools import partial
from typing import cast

from npu.compiler.analysis.fusion import find_fusions
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Constant
from npu.compiler.lowering.budget import row_bytes
from npu.compiler.lowering.expansion.reductions import factor_reductions
from npu.compiler.lowering.expansion.scans import expand_scans
from npu.compiler.lowering.expansion.sorts import expand_sorts
from npu.compiler.lowering.expansion.specialise import specialise
from npu.compiler.lowering.expansion.transforms import expand_transforms
from npu.compiler.lowering.fusion.attention import fuse_attention
from npu.compiler.lowering.fusion.buffers import Buffers
from npu.compiler.lowering.fusion.dataflow import Dataflow, plan_dataflow
from npu.compiler.lowering.grouping.scheduling import schedule
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.linking import link
from npu.compiler.lowering.phasing.waves import phases_of
from npu.errors import DeviceMemoryError
from npu.hardware.spec import CardSpec, format_size
from npu.isa.program import Literal, Program


def lower(
    graph: Graph,
    sizes: Mapping[str, int],
    spec: CardSpec,
    weights_bytes: int,
    half: bool,
    level: int,
    host: HostCosts | None,
) -> Program:
    """`sizes` gives each symbol's value. With `half` false, no activation is stored as FP16."""
    if graph.has(Custom):
        return link(
            specialise(graph, sizes),
            half,
            spec,
            weights_bytes,
            lambda subgraph: lower(subgraph, {}, spec, weights_bytes, half, level, host),
            partial(check_fits, spec, weights_bytes),
        )
    buffers = Buffers()
    dataflow = _dataflow(graph, sizes, spec, buffers, half)
    if level > 1:
        dataflow = fuse_attention(dataflow, buffers, spec)
    tiles = (tile for kernel in dataflow.kernels for tile in kernel.tiles)
    stored = [buffer for buffer, _ in buffers.among((*dataflow.inputs, *tiles))]
    check_fits(spec, weights_bytes, max((each.size_bytes for each in stored), default=0))
    placement, groups = schedule(dataflow, buffers, spec, level, host)
    check_fits(spec, weights_bytes, placement.ddr_bytes)
    literals = [(placement.tile(tile), cast(Constant, op).data) for tile, op in dataflow.literals]
    return Program(
        spec,
        phases_of(placement.tasks(), spec, host),
        inputs=tuple(map(placement.tile, dataflow.inputs)),
        outputs=tuple(map(placement.tile, dataflow.outputs)),
        literals=tuple(Literal(tile.address, data.tobytes()) for tile, data in literals),
        ddr_bytes=placement.ddr_bytes,
        weights_bytes=weights_bytes,
        groups=groups,
    )


def check_fits(spec: CardSpec, weights_bytes: int, tensors_bytes: int) -> None:
    if weights_bytes + tensors_bytes > spec.ddr_bytes:
        raise DeviceMemoryError(
            f"the model is too large for a cluster's {format_size(spec.ddr_bytes)} of DDR: its "
            f"weights take {format_size(weights_bytes)} and its tensors at these shapes at least "
            f"{format_size(tensors_bytes)}; use a smaller model or batch, or more clusters "
            "(`clusters=N`, or `--clusters N` for a command)"
        )


def _dataflow(
    graph: Graph, sizes: Mapping[str, int], spec: CardSpec, buffers: Buffers, half: bool
) -> Dataflow:
    graph = expand_sorts(expand_scans(specialise(graph, sizes)))
    graph = factor_reductions(expand_transforms(graph), row_bytes(spec))
    return plan_dataflow(graph, find_fusions(graph, row_bytes(spec)), buffers, half)
