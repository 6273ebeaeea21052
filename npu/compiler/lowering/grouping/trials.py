"""Prices a group before it is cut: its engines' time, and the traffic that its scopes cause."""

import math
from collections import Counter
from collections.abc import Sequence

from npu.compiler.lowering.budget import tensor_area
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.estimates import (
    touched_bytes,
    traffic_cycles,
    wave_cycles,
    weight_bytes,
)
from npu.compiler.lowering.grouping.operators import Operator
from npu.compiler.lowering.grouping.pieces import Piece, Split, can_split, elements
from npu.compiler.lowering.grouping.placement import l1_tensor_bytes
from npu.hardware.spec import CardSpec
from npu.isa.instructions import PANEL
from npu.isa.memory import aligned
from npu.isa.tile import Space

# Halos only grow, so the walk can stop at a contraction that is done this many times over.
_MAX_EXCESS = 2.5
# Each step sorts the tensors that are live, which long skips would make quadratic.
_MAX_LIVE_TENSORS = 256


class Trial:
    """A typical piece of a group that ends at `end`, and that grows towards the graph's start."""

    def __init__(
        self,
        operators: Sequence[Operator],
        lifetimes: dict[Buffer, range],
        live_after_bytes: Sequence[int],
        buffers: Buffers,
        spec: CardSpec,
        penalty: float,
        end: int,
        split: Split,
    ) -> None:
        self._operators, self._lifetimes, self._buffers = operators, lifetimes, buffers
        self._spec, self._end, self._split = spec, end, split
        self.start, self._penalty = end, penalty
        self._owners = min(split.factor, spec.npcs_per_cluster) if split.private else 1
        self._rounds = -(-split.factor // self._owners)
        self._share = split.share((split.factor // split.outer - 1) // 2)
        self._piece = Piece(self._share, buffers, self._outlives)
        self._engine_cycles = 0.0
        self._moved_bytes: Counter[Buffer] = Counter()
        self._windows: dict[Buffer, Space] = {}  # Those that are live.
        self._settled_cycles = 0.0  # The traffic of the others.
        self._passing_bytes = live_after_bytes[end - 1]  # Of tensors that it has not touched.
        self._peak_llb_bytes = 0
        self.spills = False

    def extend(self) -> bool:
        """Take in one more operator, if this split can."""
        self.start -= 1
        operator = self._operators[self.start]
        if not all(map(can_split, operator)) or len(self._moved_bytes) > _MAX_LIVE_TENSORS:
            return False
        parts = self._piece.parts_of(operator, self._split.private)
        for kernel, part in zip(reversed(operator), reversed(parts), strict=True):
            if part and part.head and self._excess(kernel, part) > _MAX_EXCESS:
                return False
            if self._split.private and not (part and self._suits_one_npc(kernel, part)):
                return False
            if part:
                self._add(kernel, part)
        for buffer in [x for x in self._windows if self._lifetimes[x].start == self.start]:
            self._settled_cycles += self._cost(
                self._moved_bytes.pop(buffer), self._windows.pop(buffer)
            )
        return True

    def cycles(self) -> float:
        """Of the whole group.

        What it takes or leaves is not in L1. With several rounds it also stays from the first to
        the last, so it has only the LLB that the windows never need.
        """
        cycles = self._engine_cycles + self._settled_cycles
        capacity = len(tensor_area(self._spec))
        room = capacity - self._peak_llb_bytes
        for buffer in sorted(self._moved_bytes, key=lambda each: each.size_bytes):
            if self._rounds == 1:
                fits = self._windows[buffer] is not Space.DDR and buffer.size_bytes <= capacity
            else:
                fits = not buffer.in_ddr and buffer.size_bytes <= room
                room -= buffer.size_bytes if fits else 0
            cycles += self._cost(self._moved_bytes[buffer], Space.LLB if fits else Space.DDR)
        return cycles * self._penalty

    def _outlives(self, buffer: Buffer) -> bool:
        return buffer.in_ddr or self._lifetimes[buffer].stop > self._end

    def _excess(self, kernel: Kernel, part: Kernel) -> float:
        """The part's work, as a multiple of its share."""
        start, stop, whole = self._share
        return elements(part) * whole / (elements(kernel) * (stop - start))

    def _suits_one_npc(self, kernel: Kernel, part: Kernel) -> bool:
        """It writes nothing that another NPC does, and has room for a row beside L1's tensors."""
        expression, is_share = part.expression, self._excess(kernel, part) == 1
        if self._outlives(self._buffers.of(expression.target)) and not is_share:
            return False
        row = max(math.prod(expression.shape[axis] for axis in expression.row_axes), PANEL)
        row_bytes = sum(aligned(row * tile.dtype.size_bytes) for tile in part.tiles)
        return 2 * row_bytes <= self._spec.l1_data_bytes - l1_tensor_bytes(self._spec)

    def _add(self, kernel: Kernel, part: Kernel) -> None:
        spec, buffers, private = self._spec, self._buffers, self._split.private
        fetched_again = max(self._rounds * weight_bytes(part) - weight_bytes(kernel), 0)
        self._engine_cycles += self._rounds * wave_cycles(part, spec, private)
        self._engine_cycles += traffic_cycles(fetched_again, Space.WEIGHTS, spec)
        # With halos, an operand's window is longer than the result's.
        replaceable = self._split.outer == self._excess(kernel, part) == 1 and any(
            buffer not in self._moved_bytes and not self._outlives(buffer)
            for buffer in buffers.overwritable(kernel)
        )
        for buffer, tile in buffers.among(part.tiles):
            if buffer not in self._moved_bytes and self._outlives(buffer) and not buffer.for_host:
                self._passing_bytes -= buffer.size_bytes
            self._moved_bytes[buffer] += touched_bytes(tile)
            if not self._outlives(buffer):
                self._windows.setdefault(buffer, Space.L1 if private else Space.LLB)
            elif self._rounds == 1:
                self._windows.setdefault(buffer, Space.DDR if buffer.in_ddr else Space.LLB)
        self._make_room(buffers.of(part.expression.target) if replaceable else None)

    def _make_room(self, in_place: Buffer | None) -> None:
        """Move the live windows that do not fit to a memory further out, as placement will."""
        spans, capacity = self._piece.spans, len(tensor_area(self._spec))
        sizes = {buffer: spans[buffer][1] - spans[buffer][0] for buffer in self._windows}
        l1_room, llb_room = l1_tensor_bytes(self._spec), capacity
        if self._passing_bytes <= capacity:  # Or else they are in DDR.
            llb_room -= self._passing_bytes
        for buffer in sorted(sizes, key=lambda each: -sizes[each]):
            scope, size = self._windows[buffer], sizes[buffer]
            if buffer is in_place:
                continue
            if scope is Space.L1 and size <= l1_room:
                l1_room -= size
            elif scope is not Space.DDR and size * self._owners <= llb_room:
                self._windows[buffer], llb_room = Space.LLB, llb_room - size * self._owners
            else:
                self._windows[buffer], self.spills = Space.DDR, True
        self._peak_llb_bytes = max(self._peak_llb_bytes, capacity - llb_room)

    def _cost(self, piece_bytes: int, scope: Space) -> float:
        return traffic_cycles(piece_bytes * self._split.factor, scope, self._spec)
