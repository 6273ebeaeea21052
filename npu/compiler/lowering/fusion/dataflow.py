"""Bufferisation: gives each tensor a buffer, and lists the kernels that fill the buffers.

A view costs nothing: it is other strides on its operand's buffer. A tensor with one use is deferred
until that use, and then computed straight into its destination (destination passing): an output, a
part of a concatenation (so padding copies nothing), or the layout that a reshape needs.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from npu.compiler.analysis.fusion import Fusion, scalar_value
from npu.compiler.analysis.states import NO_STATES, States
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import (
    Concat,
    Constant,
    ConstantLike,
    Contract,
    Gather,
    PagedAttention,
    Reduce,
    Reshape,
    Scatter,
    Transpose,
    View,
    accumulates,
    fixed,
)
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.isa.dtypes import DType
from npu.isa.instructions import Scalar, Step, Vector
from npu.isa.tile import Shape, Tile

# Deferred tensors are written recursively.
_MAX_DEFERRED_DEPTH = 32


class Buffers(Protocol):
    def new(self, dtype: DType, shape: Shape, for_host: bool = False) -> Tile: ...

    def keep_in_ddr(self, tile: Tile) -> None: ...


@dataclass(frozen=True)
class Dataflow:
    """The kernels in order. Their tiles are in virtual buffers, which have no memory yet."""

    kernels: list[Kernel]
    inputs: list[Tile]
    outputs: list[Tile]
    literals: list[tuple[Tile, ConstantLike]]  # Only constants, once shapes are fixed.
    roots: dict[Tile, Node]  # The node that a fusion stores in each target.


def plan_dataflow(
    graph: Graph,
    fusions: dict[Node, Fusion],
    buffers: Buffers,
    half: bool,
    states: States = NO_STATES,
) -> Dataflow:
    """With `half` false, every FP32 tensor that the program computes is stored as FP32."""
    return _Planner(graph, fusions, buffers, half, states).plan()


class _Planner:
    def __init__(
        self,
        graph: Graph,
        fusions: dict[Node, Fusion],
        buffers: Buffers,
        half: bool,
        states: States,
    ) -> None:
        self._states = states
        self._graph, self._fusions, self._buffers, self._half = graph, fusions, buffers, half
        self._tiles: dict[Node, Tile] = {}
        self._output_tiles: dict[Node, Tile] = {}  # An output's other readers use these too.
        self._deferred: dict[Node, int] = {}  # With the length of the chain that each one ends.
        self._kernels: list[Kernel] = []
        self._literals: list[tuple[Tile, ConstantLike]] = []
        self._roots: dict[Tile, Node] = {}

    def plan(self) -> Dataflow:
        inputs = list(map(self._for_host, self._graph.inputs))
        self._tiles.update(zip(self._graph.inputs, inputs, strict=True))
        updated = self._states.inputs
        outputs = [
            self._tiles[updated[name]] if name in updated else self._for_host(node)
            for name, node in self._graph.outputs.items()
        ]
        self._output_tiles.update(zip(self._graph.outputs.values(), outputs, strict=True))
        for node in self._states.order or self._graph.nodes:
            self._visit(node)
        for (name, node), tile in zip(self._graph.outputs.items(), outputs, strict=True):
            if name not in updated and self._tiles.get(node) is not tile:
                self._write(node, tile)
        return Dataflow(self._kernels, inputs, outputs, self._literals, self._roots)

    def _for_host(self, node: Node) -> Tile:
        return self._buffers.new(node.stored_type(self._half), fixed(node.shape), for_host=True)

    def _visit(self, node: Node) -> None:
        if node in self._states.writers:
            self._tiles[node] = self._tile(node.inputs[0])
            self._scatter(node, self._tiles[node])
            return
        if node in self._fusions or isinstance(node.op, Gather | PagedAttention):
            for each in self._operands(node):
                self._tile(each)
            depth = 1
        elif isinstance(node.op, Scatter):
            for each in node.inputs[1:]:
                self._tile(each)
            depth = 1 + self._deferred.get(node.inputs[0], 0)
        elif isinstance(node.op, Concat | View):
            depth = 1 + max(self._deferred.get(each, 0) for each in node.inputs)
            if scalar_value(node) is not None:
                return
        else:
            return
        self._deferred[node] = depth
        reorders = isinstance(node.op, Transpose | Reshape) and depth > 1
        can_wait = reorders or not isinstance(node.op, View)
        can_wait = can_wait and not accumulates(node.op)  # Its user may be stored in FP16.
        can_wait = can_wait and node not in self._states.readers
        if not can_wait or self._graph.use_counts[node] > 1 or depth > _MAX_DEFERRED_DEPTH:
            self._tile(node)

    def _operands(self, node: Node) -> list[Node]:
        """The tensors that the kernel for `node` reads."""
        if (fusion := self._fusions.get(node)) is None:
            return list(node.inputs)
        tiles = [each for each in fusion.operands if scalar_value(each) is None]
        return [*(fusion.contraction.inputs if fusion.contraction else ()), *tiles]

    def _tile(self, node: Node) -> Tile:
        """Where `node` can be read, computing it first if need be."""
        if node not in self._tiles:
            self._tiles[node] = self._in_place(node) or self._stored(node)
            self._deferred.pop(node, None)
        return self._tiles[node]

    def _in_place(self, node: Node) -> Tile | None:
        op = node.op
        if isinstance(op, Constant) and op.address is not None:
            return op.tile
        if isinstance(op, ConstantLike):
            dtype = DType.of(op.data) if isinstance(op, Constant) else node.dtype
            tile = self._buffers.new(dtype, fixed(node.shape), for_host=True)
            self._literals.append((tile, op))
            return tile
        if isinstance(op, Reshape) and node.inputs[0] in self._deferred:
            return None
        return op.view(self._tile(node.inputs[0])) if isinstance(op, View) else None

    def _stored(self, node: Node) -> Tile:
        dtype = node.stored_type(self._half)
        tile = self._output_tiles.get(node) or self._buffers.new(dtype, fixed(node.shape))
        if isinstance(node.op, Reshape):
            source = node.inputs[0]
            self._write(source, Tile.dense(tile.space, tile.address, dtype, fixed(source.shape)))
        else:
            self._write(node, tile)
        return tile

    def _write(self, node: Node, target: Tile, concat: Node | None = None) -> None:
        """Add the kernels that put the value of `node` in `target`, which may be part of `concat`.

        A copy into it is the work of `concat`: the source may be shared, as equal paddings are.
        """
        op = node.op
        if math.prod(target.shape) == 0:
            return
        # A wider destination would skip the rounding to FP16, so the tensor gets its own buffer.
        is_wider = node in self._fusions and target.dtype is not node.stored_type(self._half)
        if node not in self._deferred or (is_wider and node.half):
            self._copy(node, target, concat)
        elif node in self._fusions:
            self._compute(self._fusions[node], target)
        elif isinstance(op, Gather | PagedAttention):
            operands = tuple(map(self._tile, node.inputs))
            for tile in operands:  # The gather is sysDMA's: a table may not fit in LLB.
                self._buffers.keep_in_ddr(tile)
            expression = Vector(target.shape, (), (), (), (), target, node.origin)
            self._kernels.append(Kernel(expression, op, operands))
        elif isinstance(op, Scatter):
            self._buffers.keep_in_ddr(target)
            self._write(node.inputs[0], target)
            self._scatter(node, target)
        elif isinstance(op, Concat):
            start = 0
            for part in node.inputs:
                length = fixed(part.shape)[op.axis]
                self._write(part, target.sliced(op.axis, start, length), node)
                start += length
        elif isinstance(op, Transpose):
            self._write(node.inputs[0], target.transposed(op.inverse), concat)
        elif (reshaped := target.reshaped(fixed(node.inputs[0].shape))) and (
            reshaped.size == target.size  # With symbols, one number may have two formulas.
        ):
            self._write(node.inputs[0], reshaped, concat)
        else:
            self._copy(node, target, concat)

    def _scatter(self, node: Node, table: Tile) -> None:
        indices, updates = map(self._tile, node.inputs[1:])
        if updates.size and isinstance(node.op, Scatter):
            expression = Vector(updates.shape, (updates,), (), (), (), table, node.origin)
            self._kernels.append(Kernel(expression, node.op, (indices,)))

    def _copy(self, node: Node, target: Tile, concat: Node | None) -> None:
        value, origin = scalar_value(node), (concat or node).origin
        inputs, scalars = ((self._tile(node),), ()) if value is None else ((), (Scalar.of(value),))
        expression = Vector(target.shape, inputs, scalars, (), (), target, origin)
        self._kernels.append(Kernel(expression))

    def _compute(self, fusion: Fusion, target: Tile) -> None:
        head, self._roots[target] = fusion.contraction, fusion.root
        values = {each: scalar_value(each) for each in fusion.operands}
        tiles = {each: self._tile(each) for each, value in values.items() if value is None}
        scalars = {each: Scalar.of(value) for each, value in values.items() if value is not None}
        order = [*([head] if head else []), *tiles, *scalars, *reversed(fusion.steps)]
        numbers = {node: number for number, node in enumerate(order)}
        steps = tuple(_step(node, numbers) for node in reversed(fusion.steps))
        shape, axes = fusion.rows or (target.shape, ())
        origin = fusion.root.origin
        inputs = tuple(tiles.values())
        expression = Vector(shape, inputs, tuple(scalars.values()), steps, axes, target, origin)
        if head and isinstance(head.op, Contract):
            operands = tuple(map(self._tile, head.inputs))
            self._kernels.append(Kernel(expression, head.op, operands, head.origin))
        else:
            self._kernels.append(Kernel(expression))


def _step(node: Node, numbers: dict[Node, int]) -> Step:
    operands = tuple(numbers[each] for each in node.inputs)
    if isinstance(node.op, Reduce):
        return Step(node.op.function, node.dtype, operands, reduces=True)
    return Step(node.function or "", node.dtype, operands)
