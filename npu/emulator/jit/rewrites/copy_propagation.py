"""Copy propagation and dead-copy elimination: skips the copies that nothing can observe.

    copy LLB a -> L1 x;  vector x -> L1 y;  copy y -> LLB b     becomes     vector a -> b

A reader can use the source of a copy, as long as that has not changed, and a copy whose readers all
do so is dead. `copy_coalescing` does the same for results.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from npu.emulator.jit.operations import Operation, operations_of
from npu.emulator.jit.rewrites.aliasing import AccessLog, are_disjoint
from npu.emulator.jit.rewrites.copy_coalescing import coalesce_copies, only_copies
from npu.isa.instructions import Copy, Matmul
from npu.isa.program import Program
from npu.isa.tile import Shape, Space, Tile, dense_strides, merge_axes


class _Definition(NamedTuple):
    """Bytes that hold part of the dense target of `writer`."""

    start: int
    end: int
    writer: Operation


_START, _END = attrgetter("start"), attrgetter("end")
_MAX_PARTIAL_WRITES = 8


class _ReachingDefinitions:
    """Which write each byte of one memory comes from."""

    def __init__(self) -> None:
        self.definitions: list[_Definition] = []
        # Strided writes since. Together they may yet cover, and so kill, earlier definitions.
        self.partial_writes: list[Tile] = []

    def replace(self, start: int, end: int, writer: Operation | None = None) -> list[_Definition]:
        """Kill the definitions of these bytes, and give them."""
        replaced = _touching(self.definitions, start, end)
        old, new = self.definitions[replaced], [_Definition(start, end, writer)] if writer else []
        if old and old[0].start < start:
            new.insert(0, _Definition(old[0].start, start, old[0].writer))
        if old and old[-1].end > end:
            new.append(_Definition(end, old[-1].end, old[-1].writer))
        self.definitions[replaced] = new
        return old


def without_copies(program: Program) -> list[Operation]:
    """The operations of a verified program that are still needed, in its order."""
    operations = operations_of(program)
    propagator = _Propagator(operations)
    for operation in operations:
        propagator.visit(operation)
    operations = [each for each in operations if each.needed]
    coalesce_copies(operations, propagator.sole_copiers())
    return [each for each in operations if each.needed]


class _Propagator:
    """Tracks definitions in LLB and each L1 and IM, and sends readers to the sources of copies."""

    def __init__(self, operations: list[Operation]) -> None:
        self._readers: Counter[Operation] = Counter()
        self._copiers: dict[Operation, Operation] = {}  # Of a writer's whole result.
        self._bypassed: set[Operation] = set()  # Loads whose sources have other readers now.
        self._contents: defaultdict[tuple[Space, int | None], _ReachingDefinitions] = defaultdict(
            _ReachingDefinitions
        )
        self._writes = AccessLog()
        for operation in operations:
            self._writes.add(operation, operation.target)

    def visit(self, operation: Operation) -> None:
        operation.reads = tuple([self._read(operation, tile) for tile in operation.reads])
        if isinstance(operation.instruction, Matmul) and operation.instruction.accumulate:
            self._read(operation, operation.target)
        if operation.target.space is not Space.DDR:  # The host can observe DDR.
            self._write(operation)

    def sole_copiers(self) -> dict[Operation, Operation]:
        """For each result that nothing reads but one copy, that copy."""
        return {
            writer: copy
            for writer, copy in self._copiers.items()
            if self._readers[writer] == 1 and copy not in self._bypassed
        }

    def _contents_of(self, tile: Tile, npc: int | None) -> _ReachingDefinitions:
        return self._contents[tile.space, None if tile.space is Space.LLB else npc]

    def _read(self, reader: Operation, tile: Tile) -> Tile:
        contents = self._contents_of(tile, reader.npc)
        if contents.partial_writes:
            self._keep_overwritten(contents, tile)
        if not (definitions := contents.definitions):
            return tile
        start, end = tile.extent
        definitions = definitions[_touching(definitions, start, end)]
        if len(definitions) == 1 and definitions[0].start <= start and end <= definitions[0].end:
            writer = definitions[0].writer
            if _is_load(writer) and (view := self._at_source(tile, writer, reader)):
                self._bypassed.add(writer)
                return view
            is_whole = tile.dtype is writer.target.dtype and tile.size == writer.target.size
            if only_copies(reader) and is_whole and tile.is_dense:
                self._copiers[writer] = reader
        for definition in definitions:
            self._observe(definition.writer)
        return tile

    def _at_source(self, tile: Tile, load: Operation, reader: Operation) -> Tile | None:
        (source,), copy = load.reads, load.target
        if tile.dtype is not copy.dtype:
            return None
        skip = (tile.address - copy.address) // tile.dtype.size_bytes
        found = _translated(tile.shape, tile.strides, skip, source.shape, source.strides)
        if found is None:
            return None
        view = source.viewed(tile.shape, *found)
        is_constant = view.space is Space.WEIGHTS
        return view if is_constant or not self._writes.may_touch(view, load, reader, load) else None

    def _observe(self, writer: Operation) -> None:
        writer.needed = True
        self._readers[writer] += 1

    def _write(self, writer: Operation) -> None:
        target = writer.target
        contents = self._contents_of(target, writer.npc)
        if target.is_dense:
            writer.needed = not _is_load(writer)
            if contents.partial_writes:
                self._keep_overwritten(contents, target)
            contents.replace(*target.extent, writer)
            return
        partial_writes = contents.partial_writes
        if len(partial_writes) >= _MAX_PARTIAL_WRITES or not all(
            are_disjoint(target, each) for each in partial_writes
        ):
            self._keep_overwritten(contents)
        partial_writes.append(target)
        start = min(each.extent[0] for each in partial_writes)
        end = max(each.extent[1] for each in partial_writes)
        if sum(each.size_bytes for each in partial_writes) == end - start:  # No gap is left.
            contents.replace(start, end)
            partial_writes.clear()

    def _keep_overwritten(self, contents: _ReachingDefinitions, used: Tile | None = None) -> None:
        """A partial write does not kill earlier definitions, so mark those as needed.

        With `used`, do so only if that tile overlaps a partial write.
        """
        extents = [each.extent for each in contents.partial_writes]
        if used and not any(a < used.extent[1] and used.extent[0] < b for a, b in extents):
            return
        for start, end in extents:
            for definition in contents.replace(start, end):
                self._observe(definition.writer)
        contents.partial_writes.clear()


def _is_load(operation: Operation) -> bool:
    return isinstance(operation.instruction, Copy) and operation.reads[0].space is not Space.L1


def _touching(definitions: list[_Definition], start: int, end: int) -> slice:
    first = bisect_right(definitions, start, key=_END)
    return slice(first, bisect_left(definitions, end, first, key=_START))


@lru_cache(maxsize=4096)
def _translated(
    shape: Shape, strides: tuple[int, ...], skip: int, whole: Shape, steps: tuple[int, ...]
) -> tuple[tuple[int, ...], int] | None:
    """The strides and the skip, on a source with these `steps`, of a view of its dense copy."""
    whole, (steps,), _ = merge_axes(whole, (steps,), (False,) * len(whole))
    if steps[-1] != 1:
        return None  # The copy is what makes its rows contiguous.
    if len(whole) == 1:
        return strides, skip
    pitches = dense_strides(whole)

    def digits(offset: int) -> list[int]:
        return [offset // pitch % size for pitch, size in zip(pitches, whole, strict=True)]

    def at_source(offset: int) -> int:
        return sum(digit * step for digit, step in zip(digits(offset), steps, strict=True))

    moving = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    if any(stride < 0 for _, stride in moving):
        return None
    for axis, length in enumerate(whole):
        reach = sum((size - 1) * digits(stride)[axis] for size, stride in moving)
        if digits(skip)[axis] + reach >= length:
            return None  # It runs on from one row of the copy into the next.
    return tuple(map(at_source, strides)), at_source(skip)
