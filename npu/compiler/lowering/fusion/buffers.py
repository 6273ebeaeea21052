"""Virtual buffers: the tensors that kernels store, before memory is allocated for them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from npu.compiler.lowering.fusion.kernels import Kernel
from npu.isa.dtypes import DType
from npu.isa.tile import Shape, Space, Tile

# Until they are placed, buffers lie this far apart in an imaginary DDR, so that any view of one is
# an ordinary tile whose address tells which buffer it belongs to.
_SPACING = 1 << 256


@dataclass(eq=False)
class Buffer:
    """A tensor or, with `whole`, a slice buffer: the part of it that one slice of a group needs."""

    address: int
    size_bytes: int
    for_host: bool = False
    in_ddr: bool = False
    whole: "Buffer | None" = None


class Buffers:
    def __init__(self) -> None:
        self.all: list[Buffer] = []

    def new(self, dtype: DType, shape: Shape, for_host: bool = False) -> Tile:
        """A buffer `for_host` is in DDR from before the program starts until after it ends."""
        tile = Tile.dense(Space.DDR, len(self.all) * _SPACING, dtype, shape)
        self.all.append(Buffer(tile.address, max(tile.size_bytes, 1), for_host, for_host))
        return tile

    def slice_buffer(self, whole: Buffer, size_bytes: int) -> Buffer:
        self.all.append(Buffer(len(self.all) * _SPACING, size_bytes, whole=whole))
        return self.all[-1]

    def keep_in_ddr(self, tile: Tile) -> None:
        if tile.space is not Space.WEIGHTS:
            self.of(tile).in_ddr = True

    def of(self, tile: Tile) -> Buffer:
        return self.all[tile.address // _SPACING]

    def among(self, tiles: Iterable[Tile]) -> list[tuple[Buffer, Tile]]:
        """Those of the tiles that have a buffer, each with it."""
        return [(self.of(tile), tile) for tile in tiles if tile.space is Space.DDR]

    def live_ranges(self, kernels: Iterable[tuple[int, Kernel]]) -> dict[Buffer, range]:
        """Liveness: from first to last use of each buffer, given each kernel's time, in order."""
        live_ranges: dict[Buffer, range] = {}
        for time, kernel in kernels:
            for buffer, _ in self.among(kernel.tiles):
                first = live_ranges[buffer].start if buffer in live_ranges else time
                live_ranges[buffer] = range(first, time + 1)
        return live_ranges

    def overwritable(self, kernel: Kernel) -> list[Buffer]:
        """The operands that the kernel could overwrite in place.

        It reads them elementwise or, for attention's queries, before it writes the same rows.
        """
        target = kernel.expression.target
        result = self.of(target)

        def layout(buffer: Buffer, tile: Tile) -> tuple[object, ...]:
            place = tile.address - buffer.address, tile.dtype, tile.shape, tile.strides
            return buffer.size_bytes, buffer.in_ddr, *place

        queries = kernel.prologue[0].head_operands[:1] if kernel.prologue else ()
        inputs, own = self.among((*kernel.expression.inputs, *queries)), layout(result, target)
        alike = Counter(buffer for buffer, tile in inputs if layout(buffer, tile) == own)
        reads = Counter(buffer for buffer, _ in self.among(kernel.reads))
        return [] if result.in_ddr else [x for x, count in alike.items() if count == reads[x]]
