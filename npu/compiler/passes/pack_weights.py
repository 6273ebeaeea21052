"""Weight prepacking: one layout for the constants, whatever the input shapes, schedule or host."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants.lazy import Box, Lazy, Tensor, copy_to, same_bits, sample, whole
from npu.compiler.ir.folding import MAX_GROWTH_ELEMENTS
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Constant, Contract
from npu.compiler.ir.tied import tied_matrix
from npu.compiler.passes.quantisation.narrow_weights import (
    encoded_panels,
    encoding_for,
    narrow_weights,
)
from npu.compiler.passes.tied_embeddings import can_unpack, packed_columns
from npu.isa.dtypes import Array, DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD
from npu.isa.memory import aligned, allocate

# Room after the weights for the constants of a general graph. It costs no RAM until it is used.
_SPARE_FRACTION = 1 / 8
_MAX_GRAIN = 1 << 22


def pack_panels(graph: Graph) -> Graph:
    """contract(x, w: [depth, 70])  ->  contract(x, w: [3, depth, 32], packed_columns=70)

    8-bit weights also interleave K by 4, as VNNI and NEON's sdot take them: [3, depth / 4, 32 * 4].
    Narrow weights become the bytes of an encoding: [3, words, bytes of a word].
    """
    narrow = narrow_weights(graph)
    encodings = {node: encoding_for(coded) for node, coded in narrow.items()}
    matrices = {node.inputs[1] for node in graph.nodes if isinstance(node.op, Contract)}

    @cache
    def packed(matrix: Node) -> Node:
        assert matrix.value is not None
        encoding = encodings.get(matrix)
        panels = encoded_panels(narrow[matrix], encoding) if encoding else _panels(matrix.value)
        dtype = DType.UINT8 if encoding else matrix.dtype
        return Node.make(Constant(panels, dtype), (), matrix.origin)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if (tied := tied_matrix(node)) and tied in matrices and can_unpack(encodings.get(tied)):
            b = Builder(node.origin)
            return packed_columns(b, tied, packed(tied), encodings.get(tied), inputs[1])
        if not isinstance(node.op, Contract) or (data := inputs[1].value) is None:
            return node.with_inputs(inputs)
        left, right = inputs
        op = replace(node.op, packed_columns=data.shape[-1], encoding=encodings.get(right))
        return Node.make(op, (left, packed(right)), node.origin, node.half)

    return graph.rewrite(rule)


def _panels(matrices: Tensor) -> Tensor:
    *batch, depth, columns = matrices.shape
    depth_per_word = QUAD if DType(matrices.dtype.name) in BYTE_TYPES else 1
    if not isinstance(matrices, Lazy):
        return _packed(matrices, depth_per_word)

    def compute(box: Box) -> Array:
        *outer, panels, words, lanes = box
        down = slice(words.start * depth_per_word, min(words.stop * depth_per_word, depth))
        across = slice(panels.start * PANEL, min(panels.stop * PANEL, columns))
        return _packed(matrices[(*outer, down, across)], depth_per_word)[..., lanes]

    *outer, row, column = matrices.strides
    shape = (*batch, -(-columns // PANEL), -(-depth // depth_per_word), PANEL * depth_per_word)
    # A whole panel, or a whole word of each panel: whichever is contiguous in the file.
    grain = min(shape[-2 if abs(row) < abs(column) else -3] * shape[-1], _MAX_GRAIN)
    return Lazy(shape, matrices.dtype, (*outer, column, row, 0), compute, grain=grain)


def _packed(matrices: Array, depth_per_word: int) -> Array:
    *batch, depth, columns = matrices.shape
    words, panels = -(-depth // depth_per_word), -(-columns // PANEL)
    if depth % depth_per_word or columns % PANEL:
        padding = [(0, 0)] * len(batch) + [(0, -depth % depth_per_word), (0, -columns % PANEL)]
        matrices = np.pad(matrices, padding)
    split = matrices.reshape(*batch, words, depth_per_word, panels, PANEL)
    by_panel = np.moveaxis(split, (-2, -3), (-4, -1))
    return by_panel.reshape(*batch, panels, words, PANEL * depth_per_word)


def pool_constants(graph: Graph, earlier: tuple[Graph, Array] | None = None) -> tuple[Graph, Array]:
    """Move every constant into one read-only block, in order of use. Also return the block.

    It extends the block of an `earlier` result, and shares the constants that are there already.
    Lazy constants are computed here, straight into their places.
    """
    other, weights = earlier or (Graph((), {}), allocate(0))
    pooled = defaultdict(list)
    for constant in reversed(constants_of(other).values()):
        pooled[_key(constant.value)].append(constant)
    addresses: dict[Node, int | None] = {}
    added: list[Constant] = []
    end = len(weights)
    for node, constant in constants_of(graph).items():
        alike = pooled.get(_key(constant.value), ()) if pooled else ()
        if same := next((x for x in alike if same_bits(constant.value, x.value)), None):
            addresses[node] = same.address
        else:
            addresses[node] = end
            added.append(replace(constant, address=end))
            end += aligned(constant.value.nbytes)
    if end > len(weights):
        weights = _extended(weights, end)
        for constant in added:
            copy_to(constant.tile.array(weights), constant.value)
    weights.flags.writeable = False
    return placed_in(graph, weights, addresses), weights


def _extended(weights: Array, size_bytes: int) -> Array:
    """A writable block that starts with `weights`, in place if the room after them is enough."""
    block = weights.base
    if not isinstance(block, np.ndarray) or len(block) < size_bytes:
        block = allocate(size_bytes + int(size_bytes * _SPARE_FRACTION))
        block[: len(weights)] = weights
    return block[:size_bytes]


def constants_of(graph: Graph) -> dict[Node, Constant]:
    return {node: node.op for node in graph.nodes if isinstance(node.op, Constant)}


def placed_in(graph: Graph, weights: Array, addresses: Mapping[Node, int | None]) -> Graph:
    """The graph with its constants as views of `weights`, at `addresses` or else at their own."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(node.op, Constant):
            return node.with_inputs(inputs)
        op = replace(node.op, address=addresses.get(node, node.op.address))
        return replace(node, op=replace(op, value=op.tile.array(weights)))

    return graph.rewrite(rule)


def _key(value: Tensor) -> tuple[object, ...]:
    compared = whole(value) if value.size <= MAX_GROWTH_ELEMENTS else sample(value)
    return value.dtype, value.shape, compared.tobytes()
