"""Weight prepacking: one layout for the constants, whatever the input shapes, schedule or host."""

from dataclasses import replace

import numpy as np

from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Constant, Contract
from npu.isa.dtypes import Array, DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD
from npu.isa.memory import aligned, allocate
from npu.isa.tile import Space, Tile


def pack_panels(graph: Graph) -> Graph:
    """contract(x, w: [depth, 70])  ->  contract(x, w: [3, depth, 32], packed_columns=70)

    8-bit weights also interleave K by 4, as VNNI and NEON's sdot take them: [3, depth / 4, 32 * 4].
    """
    packed: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(node.op, Contract) or (data := inputs[1].data) is None:
            return node.with_inputs(inputs)
        left, right = inputs
        if right not in packed:
            packed[right] = Node.make(Constant(_panels(data), right.dtype), (), right.origin)
        op = replace(node.op, packed_columns=data.shape[-1])
        return Node.make(op, (left, packed[right]), node.origin, node.half)

    return graph.rewrite(rule)


def _panels(matrices: Array) -> Array:
    *batch, depth, columns = matrices.shape
    depth_per_word = QUAD if DType.of(matrices) in BYTE_TYPES else 1
    words, panels = -(-depth // depth_per_word), -(-columns // PANEL)
    padded = np.pad(
        matrices, [(0, 0)] * len(batch) + [(0, -depth % depth_per_word), (0, -columns % PANEL)]
    )
    split = padded.reshape(*batch, words, depth_per_word, panels, PANEL)
    return np.moveaxis(split, (-2, -3), (-4, -1)).reshape(
        *batch, panels, words, PANEL * depth_per_word
    )


def pool_constants(graph: Graph) -> tuple[Graph, Array]:
    """Move every constant into one read-only block, in order of use. Also return the block."""
    weights = allocate(sum(aligned(n.data.nbytes) for n in graph.nodes if n.data is not None))
    address = 0

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        nonlocal address
        if node.data is None:
            return node.with_inputs(inputs)
        tile = Tile.dense(Space.WEIGHTS, address, DType.of(node.data), node.data.shape)
        data = tile.array(weights)
        data[...] = node.data
        data.flags.writeable = False
        address += aligned(data.nbytes)
        return replace(node, op=Constant(data, node.dtype, tile.address))

    pooled = graph.rewrite(rule)
    weights.flags.writeable = False
    return pooled, weights
