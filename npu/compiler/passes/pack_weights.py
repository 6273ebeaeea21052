"""Weight prepacking: one layout for the constants, whatever the input shapes, schedule or host."""

import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Constant, Contract
from npu.isa.dtypes import Array, DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD
from npu.isa.memory import aligned, allocate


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
    padding = [(0, 0)] * len(batch) + [(0, -depth % depth_per_word), (0, -columns % PANEL)]
    split = np.pad(matrices, padding).reshape(*batch, words, depth_per_word, panels, PANEL)
    by_panel = np.moveaxis(split, (-2, -3), (-4, -1))
    return by_panel.reshape(*batch, panels, words, PANEL * depth_per_word)


def pool_constants(graph: Graph, earlier: tuple[Graph, Array] | None = None) -> tuple[Graph, Array]:
    """Move every constant into one read-only block, in order of use. Also return the block.

    It extends the block of an `earlier` result, and shares the constants that are there already.
    """
    other, weights = earlier or (Graph((), {}), allocate(0))
    pooled = {_key(x.op.data): x.op for x in other.nodes if isinstance(x.op, Constant)}
    addresses: dict[Node, int | None] = {}
    added: list[Constant] = []
    end = len(weights)
    for node in graph.nodes:
        if node.data is None:
            continue
        same = pooled.get(_key(node.data)) if pooled else None
        if same and np.array_equal(_bytes(same.data), _bytes(node.data)):
            addresses[node] = same.address
        else:
            addresses[node] = end
            added.append(Constant(node.data, node.dtype, end))
            end += aligned(node.data.nbytes)
    if end > len(weights):
        shared, weights = weights, allocate(end)
        weights[: len(shared)] = shared
        for constant in added:
            constant.tile.array(weights)[...] = constant.data
    weights.flags.writeable = False
    return placed_in(graph, weights, addresses), weights


def placed_in(graph: Graph, weights: Array, addresses: Mapping[Node, int | None]) -> Graph:
    """The graph with its constants as views of `weights`, at `addresses` or else at their own."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(node.op, Constant):
            return node.with_inputs(inputs)
        op = replace(node.op, address=addresses.get(node, node.op.address))
        return replace(node, op=replace(op, data=op.tile.array(weights)))

    return graph.rewrite(rule)


def _bytes(data: Array) -> Array:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def _key(data: Array) -> tuple[object, ...]:
    return data.dtype, data.shape, zlib.crc32(_bytes(data).data)
