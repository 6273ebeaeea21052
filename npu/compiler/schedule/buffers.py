"""Places the tensors that kernels store: in LLB where they fit, else in DDR, reusing dead ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npu.compiler.schedule.budget import tensor_area
from npu.compiler.schedule.kernels import Kernel
from npu.hardware.spec import CardSpec
from npu.isa.dtypes import DType
from npu.isa.memory import aligned
from npu.isa.tile import Shape, Space, Tile

# Until they are placed, buffers lie this far apart in an imaginary DDR, so that any view of one is
# an ordinary tile whose address tells which buffer it belongs to.
_SPACING = 1 << 256


@dataclass
class _Buffer:
    size_bytes: int
    for_host: bool
    in_ddr: bool
    space: Space = Space.DDR
    address: int = 0


class _Heap:
    """First fit."""

    def __init__(self, bottom: int) -> None:
        self._bottom = self.peak = bottom
        self._taken: dict[int, int] = {}

    @property
    def top(self) -> int:
        return max(self._taken.values(), default=self._bottom)

    def gap(self, size_bytes: int) -> int:
        address = self._bottom
        for start, end in sorted(self._taken.items()):
            if address + size_bytes <= start:
                break
            address = end
        return address

    def take(self, size_bytes: int) -> int:
        address = self.gap(size_bytes)
        self._taken[address] = address + size_bytes
        self.peak = max(self.peak, address + size_bytes)
        return address

    def release(self, address: int) -> None:
        del self._taken[address]


class Buffers:
    def __init__(self, spec: CardSpec) -> None:
        self._spec = spec
        self._buffers: list[_Buffer] = []
        self._llb, self._ddr = _Heap(tensor_area(spec).start), _Heap(0)
        self._heaps = {Space.LLB: self._llb, Space.DDR: self._ddr}

    @property
    def ddr_bytes(self) -> int:
        return self._ddr.peak

    def new(self, dtype: DType, shape: Shape, for_host: bool = False) -> Tile:
        """A buffer `for_host` is in DDR from before the program starts until after it ends."""
        tile = Tile.dense(Space.DDR, len(self._buffers) * _SPACING, dtype, shape)
        self._buffers.append(_Buffer(aligned(max(tile.size_bytes, 1)), for_host, for_host))
        return tile

    def keep_in_ddr(self, tile: Tile) -> None:
        if tile.space is not Space.WEIGHTS:
            self._buffers[tile.address // _SPACING].in_ddr = True

    def placed(self, tile: Tile) -> Tile:
        if tile.space is Space.WEIGHTS:
            return tile
        number, offset = divmod(tile.address, _SPACING)
        buffer = self._buffers[number]
        return tile.at(buffer.space, buffer.address + offset)

    def place(self, kernels: Sequence[Kernel]) -> Iterator[tuple[Kernel, range]]:
        """Each kernel with real addresses, and the part of LLB that is free while it runs."""
        touched = [
            sorted({tile.address // _SPACING for tile in kernel.tiles if tile.space is Space.DDR})
            for kernel in kernels
        ]
        last_use = {number: time for time, numbers in enumerate(touched) for number in numbers}
        live = {number for number, buffer in enumerate(self._buffers) if buffer.for_host}
        for number in sorted(live):
            self._take(self._buffers[number])
        for time, (kernel, numbers) in enumerate(zip(kernels, touched, strict=True)):
            for number in numbers:
                if number not in live:
                    live.add(number)
                    self._take(self._buffers[number])
            yield kernel.with_tiles(self.placed), range(self._llb.top, self._spec.llb_bytes)
            for number in numbers:
                buffer = self._buffers[number]
                if last_use[number] == time and not buffer.for_host:
                    self._heaps[buffer.space].release(buffer.address)

    def _take(self, buffer: _Buffer) -> None:
        fits = self._llb.gap(buffer.size_bytes) + buffer.size_bytes <= tensor_area(self._spec).stop
        buffer.space = Space.LLB if fits and not buffer.in_ddr else Space.DDR
        buffer.address = self._heaps[buffer.space].take(buffer.size_bytes)
