"""Graph scheduling: from kernels on whole tensors to tasks with addresses, and a summary."""

from collections.abc import Iterator, Sequence
from functools import partial

from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.dataflow import Dataflow
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.groups import GroupChoice, choose_groups, main_kernel
from npu.compiler.lowering.grouping.operators import (
    Operator,
    find_operators,
    live_ranges_of,
    reordered,
)
from npu.compiler.lowering.grouping.placement import SCOPES, Placement
from npu.compiler.lowering.grouping.slices import GroupSlice, Slicing, elements, slice_axes
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.tasks import Task
from npu.hardware.spec import CardSpec
from npu.isa.schedule import Group, StoredTensor
from npu.isa.tile import Space, Tile


def schedule(
    dataflow: Dataflow, buffers: Buffers, spec: CardSpec, level: int, host: HostCosts | None
) -> tuple[Placement, tuple[Group, ...]]:
    operators = find_operators(dataflow.kernels, buffers)
    if level > 2:
        operators = reordered(operators, buffers)
    batch = next((tile.shape[0] for tile in dataflow.inputs if tile.shape), 1)
    slicer = _Slicer(operators, buffers, spec)
    choices, tasks = [], []
    for number, choice in enumerate(choose_groups(operators, buffers, spec, level, batch, host)):
        slices = slicer.tasks(choice, choice.slicing, number) if choice.slicing else None
        choices.append(choice if slices else GroupChoice(choice.operators))
        tasks += slices or [Task((kernel,), group=number) for kernel in _kernels(operators, choice)]
    placement = Placement(tasks, buffers, spec, on_chip=level > 0)

    scopes: dict[Buffer, Space] = {}  # A tensor's is the furthest of any of its slice buffers.
    for task in tasks:
        buffer = buffers.of(task.kernels[0].expression.target)
        whole, scope = buffer.whole or buffer, placement.scope(buffer)
        scopes[whole] = max(scope, scopes.get(whole, scope), key=SCOPES.index)
    return placement, tuple(_summaries(choices, operators, buffers, scopes, batch))


def _kernels(operators: Sequence[Operator], choice: GroupChoice) -> list[Kernel]:
    return [kernel for number in choice.operators for kernel in operators[number]]


def _are_disjoint(kernel: Kernel, parts: Sequence[Kernel]) -> bool:
    """They cover the kernel's result, so they overlap if together they are any larger."""
    return sum(map(elements, parts)) == elements(kernel)


class _Slicer:
    def __init__(self, operators: Sequence[Operator], buffers: Buffers, spec: CardSpec) -> None:
        self._operators, self._buffers, self._spec = operators, buffers, spec
        self._live_ranges = live_ranges_of(operators, buffers)

    def tasks(self, choice: GroupChoice, slicing: Slicing, group: int) -> list[Task] | None:
        """The group's tasks, a slice at a time or, if per-NPC, a slice for every NPC at a time.

        The search priced one slice only. Gives None if the others cannot each go to one NPC.
        """
        kernels = _kernels(self._operators, choice)
        is_live_out = partial(self._is_live_out, choice)
        slices = [
            GroupSlice(slicing.portion(n), self._buffers, is_live_out)
            for n in range(slicing.factor)
        ]
        parts: list[list[Kernel | None]] = [[] for _ in slices]
        for number in reversed(choice.operators):
            for group_slice, own in zip(slices, parts, strict=True):
                own[:0] = group_slice.parts_of(self._operators[number], slicing.per_npc)
        if slicing.per_npc:
            for kernel, cuts in zip(kernels, zip(*parts, strict=True), strict=True):
                shared = is_live_out(self._buffers.of(kernel.expression.target))
                if not all(cuts) or (shared and not _are_disjoint(kernel, cuts)):
                    return None

        tasks = []
        together = self._spec.npcs_per_cluster if slicing.per_npc else 1
        for first in range(0, slicing.factor, together):
            some = slice(first, first + together)
            moved = self._in_slice_buffers(choice, slices[some], parts[some], slicing.per_npc)
            tasks += [Task(each, slicing.per_npc, group=group) for each in zip(*moved, strict=True)]
        return tasks

    def _is_live_out(self, choice: GroupChoice, buffer: Buffer) -> bool:
        return buffer.in_ddr or self._live_ranges[buffer].stop > choice.operators.stop

    def _in_slice_buffers(
        self,
        choice: GroupChoice,
        slices: list[GroupSlice],
        parts: list[list[Kernel | None]],
        per_npc: bool,
    ) -> Iterator[list[Kernel]]:
        """The slices' kernels, with a slice buffer for each tensor that is local to the group."""
        local, owners = {}, len(slices) * per_npc
        for buffer in slices[0].spans:
            is_made_here = self._live_ranges[buffer].start in choice.operators
            if is_made_here and not self._is_live_out(choice, buffer):
                size_bytes = max(each.spans[buffer][1] - each.spans[buffer][0] for each in slices)
                local[buffer] = self._buffers.slice_buffer(buffer, size_bytes, owners)

        def moved(group_slice: GroupSlice, tile: Tile) -> Tile:
            if tile.space is Space.WEIGHTS or (buffer := self._buffers.of(tile)) not in local:
                return tile
            offset = tile.address - group_slice.spans[buffer][0]
            return tile.at(tile.space, local[buffer].address + offset)

        for group_slice, kernels in zip(slices, parts, strict=True):
            yield [kernel.with_tiles(partial(moved, group_slice)) for kernel in kernels if kernel]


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
            yield Group(tensors, axis, choice.slicing.factor, sources)


def _axis_name(slicing: Slicing, last: Kernel, batch: int) -> str:
    """The batch is a first axis as long as the first input's. Any other counts as rows."""
    if slice_axes(last)[0] != 0 or last.expression.shape[0] != batch:
        return "rows"
    return "batch" if slicing.outer == 1 else "batch and rows"
