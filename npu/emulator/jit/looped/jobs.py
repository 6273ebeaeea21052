"""The native kernel calls of one job, in terms of the job's size along each axis of its grid."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, cast

from npu.emulator.jit.calls.call import Call, Location, Predicate, Work
from npu.emulator.jit.calls.rows import Rows
from npu.emulator.jit.llvm.target import MachineCode
from npu.emulator.jit.looped.grids import Grid
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType
from npu.isa.tile import Space, Tile

# A thread's flags, which last while its jobs keep to the same rows. See `dispatcher`.
LEFT_READY, TRANSFORMED, KEYS_READY, VALUES_READY, _ACCEPTED = (1 << bit for bit in range(5))
_SIZE = "$"  # No model's symbol can start so.

Part = tuple[Tile, Location]  # What a job has of a tile.


def job_size(axis: int) -> int:
    """A symbol. The axis after the grid's last has that one's size in panels."""
    return cast(int, dims.symbol(f"{_SIZE}{axis}"))


@lru_cache(maxsize=4096)
def factored(dim: Dim) -> tuple[Dim, int]:
    """A formula of the launch, and a mask of the job's sizes by which it is multiplied."""
    names = [name for name in dims.symbols(dim) if name.startswith(_SIZE)]
    factor = dims.substitute(dim, dict.fromkeys(names, 1))
    assert factor * dims.product(map(dims.symbol, names)) == dim
    return factor, sum(1 << int(name.removeprefix(_SIZE)) for name in names)


class Operand(NamedTuple):
    """The loop's tile of this number, and its bytes from point to point along each grid axis.

    A further stride is for the start of the thread's next job on the last axis.
    """

    tile: int
    strides: Dims


class Area(NamedTuple):
    """A part of the thread's scratch. All loops share the areas of one number."""

    number: int


Source = Operand | Area | MachineCode  # The last stands for a word with that kernel's address.


class JobPlan(NamedTuple):
    """The location of a call's operand is a position among `sources`, and an offset."""

    grid: Grid
    calls: tuple[Call, ...]
    sources: tuple[Source, ...]
    area_bytes: Dims


class JobBuilder:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._sources: list[Source] = []
        self._area_bytes: list[Dim] = []

    def location(self, source: Source) -> Location:
        self._sources.append(source)
        return len(self._sources) - 1, 0

    def private(self, size_bytes: int) -> Location:
        self._area_bytes.append(size_bytes)
        return self.location(Area(len(self._area_bytes) - 1))

    def dense(self, dtype: DType, shape: Sequence[int]) -> Part:
        tile = Tile.dense(Space.L1, 0, dtype, tuple(shape))
        return tile, self.private(tile.size_bytes)

    def part(self, number: int, tile: Tile, axes: Sequence[int | None]) -> Part:
        """A job's part of a tile. `axes` has the tile's axis, if any, for each of the grid's."""
        shape, size = list(tile.shape), tile.dtype.size_bytes
        for position, axis in enumerate(axes):
            if axis is not None and shape[axis] != 1:
                shape[axis] = job_size(position)
        strides = [0 if x is None or shape[x] == 1 else tile.strides[x] * size for x in axes]
        return tile._replace(shape=tuple(shape)), self.location(Operand(number, (*strides, 0)))

    def call(self, work: Work, *operands: Location, predicate: Predicate | None = None) -> None:
        unless, needs, sets = predicate or Predicate()
        if work.scratch_bytes:
            operands += (self.private(work.scratch_bytes),)
        if work.fallback:
            self._calls.append(Call(work, operands, Predicate(unless, needs, sets | _ACCEPTED)))
            work, unless = work.fallback, unless | _ACCEPTED
        self._calls.append(Call(work, operands, Predicate(unless, needs, sets)))

    def add(self, calls: Iterable[Call], predicate: Predicate | None = None) -> None:
        for work, operands, _ in calls:
            self.call(work, *operands, predicate=predicate)

    def prepare(self, rows: Rows, source: Location, once: Predicate) -> Rows:
        """Give a left operand its scratch, and add its calls."""
        rows = rows.placed(source, list(map(self.private, rows.area_bytes)), once)
        for work, operands, predicate in rows.calls:
            self.call(work, *operands, predicate=predicate)
        return rows

    def plan(self, grid: Grid) -> JobPlan:
        return JobPlan(grid, tuple(self._calls), tuple(self._sources), tuple(self._area_bytes))
