"""Prices one slice of every operator, by placing its tensors and choosing its tiles."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from npu.compiler.lowering.budget import STAGING_BUFFERS, tensor_area, weight_ring
from npu.compiler.lowering.fusion.buffers import Buffers
from npu.compiler.lowering.grouping.operators import Operator
from npu.compiler.lowering.grouping.placement import Placement, Scheduled
from npu.compiler.lowering.grouping.slices import (
    Portion,
    can_slice,
    in_slice_buffers,
    portion_of,
)
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.waves import tile_tasks
from npu.hardware.spec import CardSpec
from npu.isa.dtypes import Array
from npu.isa.tile import Space


class SliceCosts(NamedTuple):
    """For each operator: its cycles, and the LLB that the slice's tensors leave free."""

    cycles: Array
    free_llb_bytes: Array
    spilt_bytes: Array  # Of the tensors that are live before it, or after the last.


def place_slice(
    operators: Sequence[Operator],
    portion: Portion,
    buffers: Buffers,
    spec: CardSpec,
    host: HostCosts | None,
) -> Placement:
    """As if the whole graph were one group, and no operator had a halo."""
    kernels = [kernel for operator in operators for kernel in operator]
    if portion.whole > 1:
        parts = [portion_of(each, portion) if can_slice(each) else each for each in kernels]
        kernels = in_slice_buffers(parts, buffers, lambda buffer: not buffer.in_ddr)
    return Placement(list(map(Scheduled, kernels)), buffers, spec, 2, host)


def price(
    placement: Placement, spec: CardSpec, host: HostCosts | None, lengths: Iterable[int]
) -> SliceCosts:
    """`lengths` are the operators' numbers of kernels."""
    *starts, end = accumulate(lengths, initial=0)
    cycles = np.add.reduceat(task_cycles(placement, spec, host), starts)
    tops = np.maximum.reduceat(placement.tops[Space.LLB], starts)
    return SliceCosts(cycles, tensor_area(spec).stop - tops, placement.spilt_bytes[[*starts, end]])


def task_cycles(placement: Placement, spec: CardSpec, host: HostCosts | None) -> list[float]:
    """While the NPCs work, sysDMA gets ahead with weights, as far as their ring buffer allows."""
    ring_cycles = len(weight_ring(spec)) / spec.ddr_bytes_per_cycle
    cycles, ahead = [], 0.0
    for tiles, staging, _ in tile_tasks(placement.tasks(), spec, host):
        npc, weights, staged = tiles.cost
        busy = max(npc, staged + max(weights - ahead, 0))
        # Nothing overlaps the first load of a tensor from DDR, or the last store.
        buffer_cycles = len(staging or ()) / STAGING_BUFFERS / spec.ddr_bytes_per_cycle
        cycles.append(busy + min(npc, staged, buffer_cycles) + spec.barrier_cycles)
        ahead = min(ahead + cycles[-1] - weights - staged, ring_cycles)
    return cycles
