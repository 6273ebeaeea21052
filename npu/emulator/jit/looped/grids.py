"""Cache blocking: cuts a loop into jobs that fit a core's cache, and are enough for the threads.

No reduction is cut, so the bits of a result do not depend on this.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from npu.emulator.jit.kernels.blocking import SLICE_WORDS
from npu.isa.dims import Dim, Dims
from npu.isa.instructions import PANEL
from npu.isa.looped.tiling import box_within, counts_of
from npu.isa.tile import Shape

_MOST_JOBS_WANTED = 32
# Below the first, passing a job to another core costs more than it saves. The rest are in elements.
_LEAST_MACS, _LEAST_ELEMENTS, _MOST_ELEMENTS = 1 << 19, 1 << 13, 1 << 16
_LEFT_ELEMENTS, _RIGHT_ELEMENTS, _SUMS = 1 << 17, 1 << 16, 1 << 15
# The scratch for im2col has the whole depth of each row.
_UNFOLDED_ELEMENTS = 1 << 21
# With fewer rows than the first, a product would wait for its weights to come from main memory.
_LEAST_ROWS, _MOST_ROWS = 64, 256
# Fetching a right operand takes about as long as multiplying it by so many rows.
_FETCH_ROWS, _LEAST_FETCH_ROWS = 16, 4
# Winograd's method transforms the weights again for each job.
_WINOGRAD_ROWS = 4
# Enough to hide the fetching of keys, and few enough that a causal mask hides many from them all.
_QUERIES = 48
# Whatever the size of their group, the queries of so many tokens fill whole register blocks.
_PAGED_TOKENS = 32


class VectorGrid(NamedTuple):
    """Each point of the grid stands for `weight` elements. A job is at least `least` long."""

    lengths: Dims
    weight: Dim
    least: Shape
    is_ordered: bool = False  # Its jobs must run one after another.

    @property
    def formulas(self) -> Dims:
        return (*self.lengths, self.weight)

    def is_shared(self, values: Sequence[int]) -> bool:
        return not self.is_ordered

    def steps(self, values: Sequence[int]) -> Sequence[int]:
        *lengths, weight = values
        share = math.prod(values) // _MOST_JOBS_WANTED
        most = min(max(share, _LEAST_ELEMENTS), _MOST_ELEMENTS) // weight
        steps = list(map(min, lengths, self.least))
        for axis in reversed(range(len(steps))):
            length, least = lengths[axis], steps[axis]
            fits = most * least // math.prod(steps)
            if fits < length:
                count = min(-(-length // max(fits, 1)), length // least)
                steps[axis] = -(-length // count)
                if axis == len(steps) - 1:  # Whole vectors.
                    steps[axis] += -steps[axis] % least
                break
            steps[axis] = length
        return steps


class GemmGrid(NamedTuple):
    """Its axes are the batch's, the rows' and the columns. The first `single` go one at a time.

    With Winograd's method a job is one panel of whole lines, each of so many `pixels`.
    """

    lengths: Dims
    depth: Dim  # In words: FP32 values, or quads of bytes.
    batch_rank: int
    single: int
    packs_right: bool
    pixels: Dim = 0
    skips_zeros: bool = False
    bits: int = 32  # Of a weight. Narrow ones are quicker to fetch.

    @property
    def formulas(self) -> Dims:
        return (*self.lengths, self.depth, self.pixels)

    def is_shared(self, values: Sequence[int]) -> bool:
        return True

    def steps(self, values: Sequence[int]) -> Sequence[int]:
        *outer, columns, depth, pixels = values
        items, rows = math.prod(outer[: self.batch_rank]), math.prod(outer[self.batch_rank :])
        panels = -(-columns // PANEL)
        reused = depth if pixels else min(depth, SLICE_WORDS)
        most = min(max(_LEFT_ELEMENTS // reused, _LEAST_ROWS), _MOST_ROWS)
        if pixels:
            return (*box_within(outer, max(_WINOGRAD_ROWS * most // pixels, 1)), PANEL)
        fetch_rows = max(_FETCH_ROWS * self.bits // 32, _LEAST_FETCH_ROWS)
        macs = items * (rows + fetch_rows) * depth * panels * PANEL
        wanted = min(1 << max((macs // _LEAST_MACS).bit_length() - 1, 0), _MOST_JOBS_WANTED)
        if self.skips_zeros:  # A job's first block of rows skips nothing, so jobs should be tall.
            most, wanted = _MOST_ROWS, min(wanted, _MOST_JOBS_WANTED // 2)
        most = min(most, max(_UNFOLDED_ELEMENTS // depth, _LEAST_ROWS))
        most = min(most, rows * -(-items // wanted), max(items * rows * panels // wanted, 16))
        widest = panels
        if self.packs_right:
            widest = max(_RIGHT_ELEMENTS // (depth * PANEL), 1)
            most = min(most, rows * max(widest // panels, 1))
        box = (1,) * self.single + box_within(outer[self.single :], most)
        widest = min(widest, max(_SUMS // (math.prod(box) * PANEL), 1))
        groups = max(-(-panels // widest), -(-wanted // math.prod(counts_of(outer, box))))
        return (*box, -(-panels // groups) * PANEL)


class AttentionGrid(NamedTuple):
    """Its axes are the keys, which stay whole, then the batch's and the rows'."""

    lengths: Dims
    macs_per_score: int
    batch_rank: int

    @property
    def formulas(self) -> Dims:
        return (*self.lengths, self.macs_per_score)

    def is_shared(self, values: Sequence[int]) -> bool:
        keys, *outer, macs_per_score = values
        items, rows = math.prod(outer[: self.batch_rank]), math.prod(outer[self.batch_rank :])
        return items * (rows + _FETCH_ROWS) * keys * macs_per_score >= 2 * _LEAST_MACS

    def steps(self, values: Sequence[int]) -> Sequence[int]:
        keys, *outer, _ = values
        rank = self.batch_rank
        return (keys, *[1] * rank, *box_within(outer[rank:], _QUERIES))


class PagedGrid(NamedTuple):
    """Its axes are the sequences, the heads of keys and the tokens."""

    lengths: Dims
    macs_per_token: Dim  # For one head of keys.

    @property
    def formulas(self) -> Dims:
        return (*self.lengths, self.macs_per_token)

    def is_shared(self, values: Sequence[int]) -> bool:
        sequences, heads, tokens, macs_per_token = values
        return sequences * heads * (tokens + _FETCH_ROWS) * macs_per_token >= 2 * _LEAST_MACS

    def steps(self, values: Sequence[int]) -> Sequence[int]:
        return (1, 1, min(values[2], _PAGED_TOKENS))


Grid = VectorGrid | GemmGrid | AttentionGrid | PagedGrid
