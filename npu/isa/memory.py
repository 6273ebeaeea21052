"""The host memory that stands in for an NPC cluster's."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npu.errors import DeviceMemoryError, ProgramError
from npu.hardware.spec import MIB, CardSpec, format_size
from npu.isa.dtypes import Array, DType
from npu.isa.program import Program
from npu.isa.tile import Shape, Space

ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 * MIB
# On huge pages, a cluster's LLB and L1s took 14 MiB more RAM and were no faster.
_HUGE_FROM_BYTES = 16 * MIB
_ALIGNED_FROM_BYTES = 1 << 16
_DDR = list(Space).index(Space.DDR)


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


def allocate(size_bytes: int) -> Array:
    """Zeroed, page-aligned bytes that cost no RAM until they are touched.

    A large block is put on huge pages: native kernels stream it, and would miss the TLB.
    """
    huge = size_bytes >= _HUGE_FROM_BYTES
    mapped_bytes = size_bytes + _HUGE_PAGE_BYTES if huge else max(size_bytes, 1)
    try:
        pages = mmap.mmap(-1, mapped_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        message = f"the host cannot give {format_size(size_bytes)} to the card: {error.strerror}"
        raise DeviceMemoryError(message) from error
    start = 0
    if huge:
        start = -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE_BYTES
        with suppress(AttributeError, OSError):  # Only some operating systems have huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE, start, size_bytes)
    return np.frombuffer(pages, np.uint8, size_bytes, start)


def empty(dtype: DType, shape: Shape) -> Array:
    """An array aligned to a cache line. In NumPy's own, half of all vectors would span two."""
    if (size_bytes := math.prod(shape) * dtype.size_bytes) < _ALIGNED_FROM_BYTES:
        return np.empty(shape, dtype.numpy)
    room = np.empty(size_bytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype.numpy, room, -room.ctypes.data % ALIGNMENT)


# Zero-copy binding: the arrays that are one launch's inputs and then its outputs, in place of DDR.
Bound = Sequence[Array]


@dataclass(frozen=True)
class Memory:
    """What one launch can address. `l1` and `im` have a row for each NPC."""

    weights: Array
    ddr: Array
    llb: Array
    l1: Array
    im: Array

    @classmethod
    def for_cluster(cls, spec: CardSpec, weights: Array, ddr_bytes: int) -> "Memory":
        npcs = spec.npcs_per_cluster
        l1 = allocate(npcs * spec.l1_bytes).reshape(npcs, -1)
        im = allocate(npcs * spec.im_bytes).reshape(npcs, -1)
        return cls(weights, allocate(ddr_bytes), allocate(spec.llb_bytes), l1, im)

    @cached_property
    def addresses(self) -> list[int]:
        """Where each memory starts in the host's, in the order of `Space`."""
        return [getattr(self, space).ctypes.data for space in Space]

    def of(self, space: Space, npc: int | None) -> Array:
        """The bytes that `space` means in a list of that NPC."""
        memory: Array = getattr(self, space)
        return memory[npc] if memory.ndim == 2 else memory

    def bound_addresses(self, program: Program, bound: Bound | None) -> list[int]:
        """Where the host has each input and output. With nothing bound, they are in `ddr`."""
        tiles = program.inputs + program.outputs
        if bound is None:
            return [self.addresses[_DDR] + tile.address for tile in tiles]
        _check_bound(program, bound)
        return [each.ctypes.data for each in bound]

    @contextmanager
    def copying(self, program: Program, bound: Bound | None) -> Iterator[None]:
        """For an executor that needs the inputs and outputs in `ddr` itself."""
        if bound is None:
            yield
            return
        _check_bound(program, bound)
        for tile, array in zip(program.inputs, bound, strict=False):
            tile.array(self.ddr)[...] = array
        yield
        for tile, array in zip(program.outputs, bound[len(program.inputs) :], strict=True):
            array[...] = tile.array(self.ddr)

    def check_holds(self, program: Program, ddr_bytes: int | None = None) -> None:
        """The verifier's proof of bounds is about memories of the sizes that the program names."""
        spec = program.spec
        if (
            len(self.weights) < program.weights_bytes
            or len(self.ddr) < (program.ddr_bytes if ddr_bytes is None else ddr_bytes)
            or len(self.llb) != spec.llb_bytes
            or self.l1.shape != (spec.npcs_per_cluster, spec.l1_bytes)
            or self.im.shape != (spec.npcs_per_cluster, spec.im_bytes)
        ):
            raise ProgramError("the program was made for larger or other memories than these")


def _check_bound(program: Program, bound: Bound) -> None:
    tiles, first_output = program.inputs + program.outputs, len(program.inputs)
    fit = len(bound) == len(tiles)
    for number, (array, tile) in enumerate(zip(bound, tiles, strict=False)):
        flags = array.flags
        fit &= array.shape == tile.shape and array.dtype == tile.dtype.numpy and flags.c_contiguous
        fit &= number < first_output or flags.writeable
    if not fit:
        raise ProgramError("the bound arrays are not the program's inputs and outputs")
