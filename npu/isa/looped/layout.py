"""Where the buffers of a looped program lie in DDR during one launch.

| literals | slots of temporaries | inputs | outputs |
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from npu.isa.dtypes import DType
from npu.isa.looped.program import LoopedProgram, buffer_of
from npu.isa.looped.registers import Reader, Registers, reader_of
from npu.isa.memory import aligned
from npu.isa.program import Literal, Program
from npu.isa.tile import Space, Tile, dense_strides


class Footprint(NamedTuple):
    """A launch's bytes of DDR: for its inputs and outputs, and for all its other buffers."""

    bound_bytes: int
    private_bytes: int


class Layout:
    """A *region* is the room of one buffer, or of one slot. That of state is its input's."""

    def __init__(self, program: LoopedProgram, registers: Registers) -> None:
        slots = defaultdict(list)
        for tile, slot in program.temporaries:
            slots[slot].append(tile)
        regions = [[each.tile] for each in program.literals] + list(slots.values())
        self.first_bound = len(regions)
        states, count = program.states, len(program.inputs)
        regions += ([tile] for tile in program.inputs)
        regions += ([] if n in states else [tile] for n, tile in enumerate(program.outputs))
        self.region_count = len(regions)
        homes = (states.get(n, count + n) for n in range(len(program.outputs)))
        self._homes = reader_of([self.first_bound + n for n in (*range(count), *homes)])
        self.region_of = {buffer_of(x): n for n, tiles in enumerate(regions) for x in tiles}
        # A decoder has dozens of inputs and outputs, but of a few shapes.
        sizes = [frozenset(tile.size_bytes for tile in tiles) for tiles in regions]
        ends = [(tile.dtype, tile.shape) for tile in program.inputs + program.outputs]
        kinds, forms = list(dict.fromkeys(sizes)), list(dict.fromkeys(ends))
        self._sizes, self._size_of = list(map(registers.reader, kinds)), _positions(sizes, kinds)
        self._forms = [(dtype, registers.reader(shape)) for dtype, shape in forms]
        self._form_of = _positions(ends, forms)
        self._input_count = count
        self._literals: list[tuple[DType, int, bytes | tuple[int, ...] | None]] = [
            (x.dtype, registers.number(x.size), registers.numbers(v) if isinstance(v, tuple) else v)
            for x, v in program.literals
        ]
        self._fixed = program.spec, program.weights_bytes, program.foreign_bytes

    def sizes_bytes(self, values: Sequence[int]) -> tuple[int, ...]:
        """Of each region."""
        return self._size_of([max(read(values), default=0) for read in self._sizes])

    def addresses(self, values: Sequence[int]) -> list[int]:
        """Of each region, and then the end of the last."""
        return list(accumulate(map(aligned, self.sizes_bytes(values)), initial=0))

    def footprint(self, addresses: Sequence[int]) -> Footprint:
        return Footprint(addresses[-1] - addresses[self.first_bound], addresses[self.first_bound])

    def frame(self, values: Sequence[int], addresses: Sequence[int]) -> Program:
        """The program's `frame` at these lengths."""
        forms = [(dtype, x := read(values), dense_strides(x)) for dtype, read in self._forms]
        places = zip(self._homes(addresses), self._form_of(range(len(forms))), strict=True)
        ends = tuple([Tile(Space.DDR, address, *forms[number]) for address, number in places])
        literals = []
        for (dtype, size, given), address in zip(self._literals, addresses, strict=False):
            if not isinstance(given, bytes):
                numbers = np.arange(values[size]) if given is None else [values[x] for x in given]
                with np.errstate(over="ignore"):  # As any cast to FP16 may.
                    given = np.asarray(numbers, np.int64).astype(dtype.numpy).tobytes()
            literals.append(Literal(address, given))
        (spec, weights_bytes, foreign_bytes), count = self._fixed, self._input_count
        buffers = ends[:count], ends[count:], tuple(literals), addresses[-1], weights_bytes
        return Program(spec, (), *buffers, foreign_bytes=foreign_bytes)


def _positions(items: Sequence[Hashable], distinct: Sequence[Hashable]) -> Reader:
    """From a value for each of the `distinct` to one for each of the items."""
    positions = {each: position for position, each in enumerate(distinct)}
    return reader_of([positions[each] for each in items])
