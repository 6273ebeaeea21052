"""Skips the copies that nothing can observe.

    copy LLB a -> L1 x;  vector x -> L1 y;  copy y -> LLB b     becomes     vector a -> b

A reader can take a tile from where it was copied, as long as that has not changed, and a copy whose
readers all do so need not be made. `early_writes` does the like for results.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from npu.emulator.jit.operations import Accesses, Operation, are_apart, operations_of
from npu.emulator.jit.rewrites.early_writes import only_copies, write_early
from npu.isa.instructions import Copy, Matmul
from npu.isa.program import Program
from npu.isa.tile import Shape, Space, Tile, dense_strides, merge_axes


class _Span(NamedTuple):
    """Bytes that hold part of the dense target of `writer`."""

    start: int
    end: int
    writer: Operation


_START, _END = attrgetter("start"), attrgetter("end")
_MAX_PATCHES = 8


class _Contents:
    """What one memory holds."""

    def __init__(self) -> None:
        self.spans: list[_Span] = []
        # Targets with gaps, written over the spans since. Together they may yet cover them.
        self.patches: list[Tile] = []

    def replace(self, start: int, end: int, writer: Operation | None = None) -> list[_Span]:
        """Gives the spans that had some of these bytes."""
        replaced = _touching(self.spans, start, end)
        old, new = self.spans[replaced], [_Span(start, end, writer)] if writer else []
        if old and old[0].start < start:
            new.insert(0, _Span(old[0].start, start, old[0].writer))
        if old and old[-1].end > end:
            new.append(_Span(end, old[-1].end, old[-1].writer))
        self.spans[replaced] = new
        return old


def without_copies(program: Program) -> list[Operation]:
    """What is left of a verified program, in its order."""
    operations = operations_of(program)
    loads = _Loads(operations)
    for operation in operations:
        loads.visit(operation)
    operations = [each for each in operations if each.needed]
    write_early(operations, loads.sole_copiers())
    return [each for each in operations if each.needed]


class _Loads:
    """Follows what LLB and each L1 and IM hold, and sends readers to the sources of copies."""

    def __init__(self, operations: list[Operation]) -> None:
        self._readers: Counter[Operation] = Counter()
        self._copiers: dict[Operation, Operation] = {}  # Of a writer's whole result.
        self._bypassed: set[Operation] = set()  # Loads whose sources have other readers now.
        self._contents: defaultdict[tuple[Space, int | None], _Contents] = defaultdict(_Contents)
        self._writes = Accesses()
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

    def _contents_of(self, tile: Tile, npc: int | None) -> _Contents:
        return self._contents[tile.space, None if tile.space is Space.LLB else npc]

    def _read(self, reader: Operation, tile: Tile) -> Tile:
        contents = self._contents_of(tile, reader.npc)
        if contents.patches:
            self._settle(contents, tile)
        if not (spans := contents.spans):
            return tile
        start, end = tile.extent
        spans = spans[_touching(spans, start, end)]
        if len(spans) == 1 and spans[0].start <= start and end <= spans[0].end:
            writer = spans[0].writer
            if _is_load(writer) and (view := self._at_source(tile, writer, reader)):
                self._bypassed.add(writer)
                return view
            is_whole = tile.dtype is writer.target.dtype and tile.size == writer.target.size
            if only_copies(reader) and is_whole and tile.is_dense:
                self._copiers[writer] = reader
        for span in spans:
            self._observe(span.writer)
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
            if contents.patches:
                self._settle(contents, target)
            contents.replace(*target.extent, writer)
            return
        patches = contents.patches
        if len(patches) >= _MAX_PATCHES or not all(are_apart(target, each) for each in patches):
            self._settle(contents)
        patches.append(target)
        start, end = min(each.extent[0] for each in patches), max(x.extent[1] for x in patches)
        if sum(each.size_bytes for each in patches) == end - start:  # No gap is left.
            contents.replace(start, end)
            patches.clear()

    def _settle(self, contents: _Contents, used: Tile | None = None) -> None:
        """Before bytes among the patches are used, admit that the old ones show through."""
        extents = [each.extent for each in contents.patches]
        if used and not any(a < used.extent[1] and used.extent[0] < b for a, b in extents):
            return
        for start, end in extents:
            for span in contents.replace(start, end):
                self._observe(span.writer)
        contents.patches.clear()


def _is_load(operation: Operation) -> bool:
    return isinstance(operation.instruction, Copy) and operation.reads[0].space is not Space.L1


def _touching(spans: list[_Span], start: int, end: int) -> slice:
    first = bisect_right(spans, start, key=_END)
    return slice(first, bisect_left(spans, end, first, key=_START))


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
