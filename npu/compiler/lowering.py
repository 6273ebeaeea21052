"""From a compiled graph to the program for one set of input shapes on one kind of card."""

from collections.abc import Iterator, Mapping

from npu.compiler.graph import Graph
from npu.compiler.passes.expand_scans import expand_scans
from npu.compiler.passes.expand_sorts import expand_sorts
from npu.compiler.passes.specialise import specialise
from npu.compiler.passes.split_reductions import split_reductions
from npu.compiler.primitives import Contract, Scatter
from npu.compiler.schedule.budget import Budget, row_bytes
from npu.compiler.schedule.buffers import Buffers
from npu.compiler.schedule.dataflow import Dataflow, plan_dataflow
from npu.compiler.schedule.groups import find_groups
from npu.compiler.schedule.kernels import Kernel
from npu.compiler.schedule.matmul_tiles import matmul_jobs
from npu.compiler.schedule.phases import PhaseBuilder
from npu.compiler.schedule.scatter_tiles import scatter_jobs
from npu.compiler.schedule.steps import Job
from npu.compiler.schedule.vector_tiles import vector_jobs
from npu.errors import DeviceMemoryError, ModelError
from npu.hardware.spec import CardSpec, format_size
from npu.isa.program import Literal, Program

# Over a hundred times what ResNet-50 needs for one image.
MAX_STEPS = 500_000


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

    builder = PhaseBuilder(spec)
    steps = 0
    for kernel, free_llb in kernels:
        transit = free_llb if kernel.needs_transit else None
        jobs = []
        for job in _jobs(kernel, Budget.for_kernel(spec, transit)):
            jobs.append(job)
            steps += len(job)
            if steps > MAX_STEPS:
                raise ModelError(
                    f"the program would have over {MAX_STEPS} tiles; use a smaller batch"
                )
        builder.add_kernel(jobs, transit)

    literals = [(buffers.placed(tile), data) for tile, data in dataflow.literals]
    return Program(
        spec,
        builder.phases(),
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
    return plan_dataflow(graph, find_groups(graph, row_bytes(spec)), buffers, half)


def _jobs(kernel: Kernel, budget: Budget) -> Iterator[Job]:
    if isinstance(kernel.head, Contract):
        return matmul_jobs(kernel, kernel.head, budget)
    if isinstance(kernel.head, Scatter):
        return scatter_jobs(kernel, kernel.head.reduction, budget)
    return vector_jobs(kernel, budget)
