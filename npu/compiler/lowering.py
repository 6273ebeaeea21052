"""From a compiled graph to the program for one set of input shapes on one kind of card."""

from collections.abc import Mapping

from npu.compiler.graph import Graph
from npu.compiler.passes.expand_scans import expand_scans
from npu.compiler.passes.expand_sorts import expand_sorts
from npu.compiler.passes.specialise import specialise
from npu.compiler.passes.split_reductions import split_reductions
from npu.compiler.schedule.budget import row_bytes
from npu.compiler.schedule.buffers import Buffers
from npu.compiler.schedule.dataflow import Dataflow, plan_dataflow
from npu.compiler.schedule.fusion import find_fusions
from npu.compiler.schedule.waves import Wave, phases_of
from npu.errors import DeviceMemoryError
from npu.hardware.spec import CardSpec, format_size
from npu.isa.program import Literal, Program


def lower(
    graph: Graph, sizes: Mapping[str, int], spec: CardSpec, weights_bytes: int, half: bool = True
) -> Program:
    """`sizes` gives each symbol's value. With `half` false, no activation is stored as FP16."""
    buffers = Buffers(spec)
    dataflow = _dataflow(graph, sizes, spec, buffers, half)
    kernels = list(buffers.place(dataflow.kernels))
    if weights_bytes + buffers.ddr_bytes > spec.ddr_bytes:
        raise DeviceMemoryError(
            f"the model is too large for a cluster's {format_size(spec.ddr_bytes)} of DDR: its "
            f"weights take {format_size(weights_bytes)} and its tensors at these shapes "
            f"{format_size(buffers.ddr_bytes)}; use a smaller model or batch"
        )

    waves = [Wave((kernel,), free_llb=free_llb) for kernel, free_llb in kernels]
    literals = [(buffers.placed(tile), data) for tile, data in dataflow.literals]
    return Program(
        spec,
        phases_of(waves, spec),
        inputs=tuple(map(buffers.placed, dataflow.inputs)),
        outputs=tuple(map(buffers.placed, dataflow.outputs)),
        literals=tuple(Literal(tile.address, data.tobytes()) for tile, data in literals),
        ddr_bytes=buffers.ddr_bytes,
        weights_bytes=weights_bytes,
    )


def rounded_origins(graph: Graph, sizes: Mapping[str, int], spec: CardSpec) -> set[str]:
    """Those of the tensors that the program for these sizes writes as FP16."""
    return {node.origin for node in _dataflow(graph, sizes, spec, Buffers(spec), True).rounded}


def _dataflow(
    graph: Graph, sizes: Mapping[str, int], spec: CardSpec, buffers: Buffers, half: bool
) -> Dataflow:
    graph = expand_sorts(expand_scans(specialise(graph, sizes)))
    graph = split_reductions(graph, row_bytes(spec))
    return plan_dataflow(graph, find_fusions(graph, row_bytes(spec)), buffers, half)
