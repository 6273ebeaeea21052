"""Stores a tied embedding once: its rows are looked up in the panels of the output matrix.

`pack_panels` does this for each lookup of the form in `npu.compiler.ir.tied`.
"""

import math

import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Gather, Reshape, fixed
from npu.compiler.passes.quantisation.narrow_tables import levels
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import PANEL, Encoding

_GATHER = Gather(from_end=False)


def can_unpack(encoding: Encoding | None) -> bool:
    """Whether its codes are whole bytes, with no zero point and at most an FP16 scale."""
    if encoding is None:
        return True
    is_centred = not (encoding.zeros or encoding.zero)
    return encoding.codes.bits >= 8 and is_centred and encoding.scales in (None, DType.FP16)


def packed_columns(
    b: Builder, matrix: Node, packed: Node, encoding: Encoding | None, indices: Node
) -> Node:
    """gather(transpose(matrix), indices), element by element from its `packed` form."""
    (depth, columns), (_, words, word_size) = fixed(matrix.shape), fixed(packed.shape)
    count, total = indices.shape[0], math.prod(fixed(packed.shape))
    # With a table, an index that falls in the last panel's padding is out of range too.
    panels = b.emit(_GATHER, b.constant(np.arange(columns) // PANEL, DType.INT32), indices)
    lanes = b.apply("rem", indices, PANEL)
    panels, lanes = (b.cast(b.reshape(x, (count, 1)), DType.INT64) for x in (panels, lanes))

    def fields(offsets: Array, size: int, lane_size: int) -> Node:
        """Fields of `size` elements. The first column of a panel has its own at `offsets`."""
        table = Node.make(Reshape((total // size, size)), (packed,), packed.origin)
        starts = b.add(b.mul(panels, words * word_size // size), b.mul(lanes, lane_size // size))
        places = b.add(starts, b.constant(offsets // size, DType.INT64))
        found = b.emit(_GATHER, table, b.reshape(places, (count * len(offsets),)))
        if size == 2:
            low, high = (b.cast(b.slice(found, 1, n, 1), DType.UINT16) for n in range(2))
            found = b.apply("or", low, b.apply("shl", high, 8))
        return b.reshape(found, (count, len(offsets)))

    if encoding is None:
        return fields(np.arange(depth) * PANEL, 1, 1)
    word, place = np.divmod(np.arange(depth), encoding.depth)
    size, first_column = encoding.codes.bits // 8, np.flatnonzero(encoding.byte_columns == 0)
    codes = fields(word * word_size + first_column[place * size], size, encoding.lane.size_bytes)
    values = levels(b, encoding.codes, codes)
    if not encoding.scales:
        return values
    scales = b.bitcast(fields(word * word_size + encoding.scales_at, 2, 2), DType.FP16)
    return b.mul(values, b.cast(scales, DType.FP32))
