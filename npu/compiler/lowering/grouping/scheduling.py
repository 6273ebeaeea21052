"""Graph scheduling: from kernels on whole tensors to placed waves, and an account of the groups."""

from collections.abc import Iterator, Sequence
from functools import partial

from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.dataflow import Dataflow
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.groups import Run, choose_groups, main_kernel
from npu.compiler.lowering.grouping.operators import (
    Operator,
    find_operators,
    lifetimes_of,
    reordered,
)
from npu.compiler.lowering.grouping.pieces import Piece, Split, elements, split_axes
from npu.compiler.lowering.grouping.placement import SCOPES, Placement
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.waves import Wave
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
    cutter = _Cutter(operators, buffers, spec)
    runs, waves = [], []
    for number, run in enumerate(choose_groups(operators, buffers, spec, level, batch, host)):
        pieces = cutter.waves(run, run.split, number) if run.split else None
        runs.append(run if pieces else Run(run.operators))
        waves += pieces or [Wave((kernel,), group=number) for kernel in _kernels(operators, run)]
    placement = Placement(waves, buffers, spec, on_chip=level > 0)

    scopes: dict[Buffer, Space] = {}  # A tensor's is the furthest that any of its windows has.
    for wave in waves:
        buffer = buffers.of(wave.kernels[0].expression.target)
        whole, scope = buffer.whole or buffer, placement.scope(buffer)
        scopes[whole] = max(scope, scopes.get(whole, scope), key=SCOPES.index)
    return placement, tuple(_described(runs, operators, buffers, scopes, batch))


def _kernels(operators: Sequence[Operator], run: Run) -> list[Kernel]:
    return [kernel for number in run.operators for kernel in operators[number]]


def _are_apart(kernel: Kernel, parts: Sequence[Kernel]) -> bool:
    """They cover the kernel's result, so they overlap if together they are any larger."""
    return sum(map(elements, parts)) == elements(kernel)


class _Cutter:
    def __init__(self, operators: Sequence[Operator], buffers: Buffers, spec: CardSpec) -> None:
        self._operators, self._buffers, self._spec = operators, buffers, spec
        self._lifetimes = lifetimes_of(operators, buffers)

    def waves(self, run: Run, split: Split, group: int) -> list[Wave] | None:
        """Each piece from start to end before the next; or private ones, an NPC's worth at once.

        The search saw one piece only. If the others cannot be private, there are no waves.
        """
        kernels = _kernels(self._operators, run)
        outlives = partial(self._outlives, run)
        pieces = [Piece(split.share(n), self._buffers, outlives) for n in range(split.factor)]
        parts: list[list[Kernel | None]] = [[] for _ in pieces]
        for number in reversed(run.operators):
            for piece, own in zip(pieces, parts, strict=True):
                own[:0] = piece.parts_of(self._operators[number], split.private)
        if split.private:
            for kernel, cuts in zip(kernels, zip(*parts, strict=True), strict=True):
                shared = outlives(self._buffers.of(kernel.expression.target))
                if not all(cuts) or (shared and not _are_apart(kernel, cuts)):
                    return None

        waves = []
        together = self._spec.npcs_per_cluster if split.private else 1
        for first in range(0, split.factor, together):
            some = slice(first, first + together)
            moved = self._in_windows(run, pieces[some], parts[some], split.private)
            waves += [Wave(each, split.private, group=group) for each in zip(*moved, strict=True)]
        return waves

    def _outlives(self, run: Run, buffer: Buffer) -> bool:
        return buffer.in_ddr or self._lifetimes[buffer].stop > run.operators.stop

    def _in_windows(
        self, run: Run, pieces: list[Piece], parts: list[list[Kernel | None]], private: bool
    ) -> Iterator[list[Kernel]]:
        """The pieces' kernels, with a window in place of each tensor that only the group uses."""
        windows = {}
        for buffer in pieces[0].spans:
            if self._lifetimes[buffer].start in run.operators and not self._outlives(run, buffer):
                size_bytes = max(each.spans[buffer][1] - each.spans[buffer][0] for each in pieces)
                windows[buffer] = self._buffers.window(buffer, size_bytes, len(pieces) * private)

        def moved(piece: Piece, tile: Tile) -> Tile:
            if tile.space is Space.WEIGHTS or (buffer := self._buffers.of(tile)) not in windows:
                return tile
            offset = tile.address - piece.spans[buffer][0]
            return tile.at(tile.space, windows[buffer].address + offset)

        for piece, kernels in zip(pieces, parts, strict=True):
            yield [kernel.with_tiles(partial(moved, piece)) for kernel in kernels if kernel]


def _described(
    runs: Sequence[Run],
    operators: Sequence[Operator],
    buffers: Buffers,
    scopes: dict[Buffer, Space],
    batch: int,
) -> Iterator[Group]:
    writers: dict[Buffer, int] = {}
    for number, run in enumerate(runs):
        kernels = _kernels(operators, run)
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
        if run.split is None:
            yield Group(tensors, sources=sources)
        else:
            axis = _axis_name(run.split, main_kernel(operators[run.operators[-1]]), batch)
            yield Group(tensors, axis, run.split.factor, sources)


def _axis_name(split: Split, last: Kernel, batch: int) -> str:
    """The batch is a first axis as long as the first input's. Any other counts as rows."""
    if split_axes(last)[0] != 0 or last.expression.shape[0] != batch:
        return "rows"
    return "batch" if split.outer == 1 else "batch and rows"
