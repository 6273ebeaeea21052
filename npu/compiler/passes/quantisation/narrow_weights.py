"""Packs a product's narrow weights as encoded panels, which the MME widens."""

import math
from dataclasses import replace

import numpy as np

from npu.compiler.ir.constants.lazy import Box, Lazy, Tensor
from npu.compiler.ir.constants.narrow import Coded, Narrow, narrowest
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import BLOCK_DEPTHS, CONSTANT_ZEROS, PANEL, Encoding

_SHALLOW = range(BLOCK_DEPTHS[0] // 2)  # Padded to a word, these may be larger than floats.


def narrow_weights(graph: Graph) -> dict[Node, Coded]:
    """The constants that products can have narrow: matrices whose blocks are whole words."""
    rights = (
        x.inputs[1] for x in graph.nodes if isinstance(x.op, Contract) and not x.op.batch_rank
    )
    found = {node: node.value.coded for node in rights if isinstance(node.value, Narrow)}
    return {node: x for node, x in found.items() if _depths(x) and node.shape[0] not in _SHALLOW}


def _depths(x: Coded) -> list[int]:
    return [each for each in BLOCK_DEPTHS if x.grid[0] == 1 or x.blocks[0] % each == 0]


def encoding_for(x: Coded) -> Encoding:
    """The one that holds it exactly in the fewest bytes."""
    is_unscaled = isinstance(x.scale, int | float) and x.scale == 1
    scales = None if is_unscaled and not x.kind.is_small_integer else narrowest(x.scale, DType.FP16)
    form = Encoding(x.kind, 0, scales)
    if isinstance(x.zero, int | float) and x.zero in CONSTANT_ZEROS:
        form = replace(form, zero=int(x.zero))
    else:
        form = replace(form, zeros=narrowest(x.zero, DType.INT8, DType.FP16))
    form = replace(form, quantises_rows=x.quantises_rows and form.can_quantise_rows)
    candidates = [replace(form, depth=each) for each in reversed(_depths(x))]
    return min(candidates, key=lambda each: -(-x.codes.shape[0] // each.depth) * each.word_bytes)


def encoded_panels(x: Coded, encoding: Encoding) -> Tensor:
    """(panels, words, bytes). Padding has the code zero, and a padding column's scale is zero."""
    depth, columns = x.codes.shape
    shape = (-(-columns // PANEL), -(-depth // encoding.depth), encoding.word_bytes)

    def compute(box: Box) -> Array:
        panels, words, places = box
        down = range(words.start * encoding.depth, min(words.stop * encoding.depth, depth))
        across = range(panels.start * PANEL, min(panels.stop * PANEL, columns))
        codes = x.codes[slice(down.start, down.stop), slice(across.start, across.stop)]
        starts = down[:: encoding.depth]
        spread = (x.spread(each, (starts, across)) for each in (x.scale, x.zero))
        scales, zeros = (
            _in_words(np.broadcast_to(p, (len(starts), len(across))), 1) for p in spread
        )
        codes = _in_words(codes, encoding.depth)
        if x.kind.is_small_integer:
            # The host's kernel subtracts two sums, which for a block of zeros would leave noise.
            lowest, highest = codes.min(-2, keepdims=True), codes.max(-2, keepdims=True)
            scales = scales * ((lowest != zeros) | (highest != zeros))
        return encoding.packed(codes, scales[..., 0, :], zeros[..., 0, :])[..., places]

    row, column = x.codes.strides
    # A whole panel, or a whole word of each panel: whichever is contiguous in the file.
    grain = math.prod(shape) // shape[0 if abs(row) < abs(column) else 1]
    return Lazy(shape, np.dtype(np.uint8), (column, row, 0), compute, grain=min(grain, 1 << 22))


def _in_words(matrix: Array, depth: int) -> Array:
    """(rows, columns) -> (panels, words, depth, PANEL)"""
    rows, columns = matrix.shape
    if rows % depth or columns % PANEL:
        matrix = np.pad(matrix, [(0, -rows % depth), (0, -columns % PANEL)])
    return matrix.reshape(-1, depth, matrix.shape[1] // PANEL, PANEL).transpose(2, 0, 1, 3)
