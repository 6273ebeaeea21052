"""Graph scheduling: from kernels on whole tensors to tasks with addresses, and a summary."""

from collections.abc import Iterator, Sequence
from itertools import count

from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.dataflow import Dataflow
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.cost_model import task_cycles
from npu.compiler.lowering.grouping.groups import GroupChoice, choose_groups, main_kernel
from npu.compiler.lowering.grouping.operators import (
    Operator,
    find_operators,
    live_ranges_of,
    reordered,
)
from npu.compiler.lowering.grouping.placement import SCOPES, Placement, Scheduled
from npu.compiler.lowering.grouping.slices import GroupSlice, Slicing, in_slice_buffers, slice_axes
from npu.compiler.lowering.host_costs import HostCosts
from npu.hardware.spec import CardSpec
from npu.isa.schedule import Group, StoredTensor
from npu.isa.tile import Space


def schedule(
    dataflow: Dataflow, buffers: Buffers, spec: CardSpec, level: int, host: HostCosts | None
) -> tuple[Placement, tuple[Group, ...]]:
    operators = find_operators(dataflow.kernels, buffers)
    if level > 2:
        operators = reordered(operators, buffers)
    batch = next((tile.shape[0] for tile in dataflow.inputs if tile.shape), 1)
    placed = []
    for choices in choose_groups(operators, buffers, spec, level, batch, host):
        order = list(_in_order(choices, operators, buffers))
        placed.append((Placement(order, buffers, spec, level, host), choices, order))
    if len(placed) > 1:
        placed.sort(key=lambda each: sum(task_cycles(each[0], spec, host)))
    placement, choices, order = placed[0]

    scopes: dict[Buffer, Space] = {}  # A tensor's is the furthest of any of its slice buffers.
    for each in order:
        buffer = buffers.of(each.kernel.expression.target)
        whole, scope = buffer.whole or buffer, placement.scope(buffer)
        scopes[whole] = max(scope, scopes.get(whole, scope), key=SCOPES.index)
    return placement, tuple(_summaries(choices, operators, buffers, scopes, batch))


def _kernels(operators: Sequence[Operator], choice: GroupChoice) -> list[Kernel]:
    return [kernel for number in choice.operators for kernel in operators[number]]


def _in_order(
    choices: Sequence[GroupChoice], operators: Sequence[Operator], buffers: Buffers
) -> Iterator[Scheduled]:
    live_ranges, regions = live_ranges_of(operators, buffers), count()
    region = next(regions)
    for group, choice in enumerate(choices):
        if choice.slicing is None:
            yield from (Scheduled(each, group, region) for each in _kernels(operators, choice))
            continue
        for kernels in _slices(choice.operators, choice.slicing, operators, buffers, live_ranges):
            region = next(regions)
            yield from (Scheduled(each, group, region) for each in kernels)
        region = next(regions)


def _slices(
    group: range,
    slicing: Slicing,
    operators: Sequence[Operator],
    buffers: Buffers,
    live_ranges: dict[Buffer, range],
) -> Iterator[list[Kernel]]:
    def is_live_out(buffer: Buffer) -> bool:
        return buffer.in_ddr or live_ranges[buffer].stop > group.stop

    def is_local(buffer: Buffer) -> bool:
        return live_ranges[buffer].start in group and not is_live_out(buffer)

    for portion in slicing.portions():
        group_slice = GroupSlice(portion, buffers, is_live_out)
        backwards = [group_slice.parts_of(operators[number]) for number in reversed(group)]
        parts = [part for each in reversed(backwards) for part in each]
        yield in_slice_buffers(parts, buffers, is_local)


def _summaries(
    choices: Sequence[GroupChoice],
    operators: Sequence[Operator],
    buffers: Buffers,
    scopes: dict[Buffer, Space],
    batch: int,
) -> Iterator[Group]:
    writers: dict[Buffer, int] = {}
    for number, choice in enumerate(choices):
        kernels = _kernels(operators, choice)
        origins: dict[Buffer, tuple[int, str]] = {}  # Of the kernel that writes most of each.
        for expression in (kernel.expression for kernel in kernels):
            buffer, written = buffers.of(expression.target), expression.target.size
            if buffer in scopes and written > origins.get(buffer, (0, ""))[0]:
                origins[buffer] = written, expression.origin
        tensors = tuple(
            StoredTensor(origin, scopes[buffer], buffer.size_bytes)
            for buffer, (_, origin) in origins.items()
        )
        read = buffers.among(tile for kernel in kernels for tile in kernel.reads)
        sources = tuple(sorted({writers[buffer] for buffer, _ in read if buffer in writers}))
        writers.update(dict.fromkeys(origins, number))
        if choice.slicing is None:
            yield Group(tensors, sources=sources)
        else:
            axis = _axis_name(choice.slicing, main_kernel(operators[choice.operators[-1]]), batch)
            yield Group(tensors, axis, len(choice.slicing.sizes), sources)


def _axis_name(slicing: Slicing, last: Kernel, batch: int) -> str:
    """The batch is the first input's first axis, perhaps merged with others."""
    if batch == 1 or slice_axes(last)[:1] != [0] or last.expression.shape[0] % batch:
        return "rows"
    return "batch" if slicing.whole == batch else "batch and rows"
