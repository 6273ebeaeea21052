"""Estimates a candidate group's cycles from one slice: engine time, plus memory traffic."""

import math
from collections import Counter
from collections.abc import Sequence

from npu.compiler.lowering.budget import tensor_area
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.cost_model import (
    task_cycles,
    touched_bytes,
    traffic_cycles,
    weight_bytes,
)
from npu.compiler.lowering.grouping.operators import Operator
from npu.compiler.lowering.grouping.placement import l1_tensor_bytes
from npu.compiler.lowering.grouping.slices import GroupSlice, Slicing, can_slice, elements
from npu.hardware.spec import CardSpec
from npu.isa.instructions import PANEL
from npu.isa.memory import aligned
from npu.isa.tile import Space

# Halos only grow, so the walk can stop at a contraction that is recomputed this many times.
_MAX_REDUNDANCY = 2.5
# Each extension sorts the live tensors, which long skip connections would make quadratic.
_MAX_LIVE_TENSORS = 256


class CandidateGroup:
    """A typical slice of a group that ends at `end`, and grows towards the graph's start."""

    def __init__(
        self,
        operators: Sequence[Operator],
        live_ranges: dict[Buffer, range],
        live_after_bytes: Sequence[int],
        buffers: Buffers,
        spec: CardSpec,
        penalty: float,
        end: int,
        slicing: Slicing,
    ) -> None:
        self._operators, self._live_ranges, self._buffers = operators, live_ranges, buffers
        self._spec, self._end, self._slicing = spec, end, slicing
        self.start, self._penalty = end, penalty
        self._owners = min(slicing.factor, spec.npcs_per_cluster) if slicing.per_npc else 1
        self._rounds = -(-slicing.factor // self._owners)
        self._portion = slicing.portion((slicing.factor // slicing.outer - 1) // 2)
        self._slice = GroupSlice(self._portion, buffers, self._is_live_out)
        self._engine_cycles = 0.0
        self._moved_bytes: Counter[Buffer] = Counter()
        self._slice_buffers: dict[Buffer, Space] = {}  # The live ones, with their memories.
        self._settled_cycles = 0.0  # The traffic of those whose live ranges are complete.
        self._live_through_bytes = live_after_bytes[end - 1]  # Live, but not used by the group.
        self._peak_llb_bytes = 0
        self.spills = False

    def extend(self) -> bool:
        """Add the operator before its first. False if this slicing cannot take that one."""
        self.start -= 1
        operator = self._operators[self.start]
        if not all(map(can_slice, operator)) or len(self._moved_bytes) > _MAX_LIVE_TENSORS:
            return False
        parts = self._slice.parts_of(operator, self._slicing.per_npc)
        for kernel, part in zip(reversed(operator), reversed(parts), strict=True):
            if part and part.head and self._redundancy(kernel, part) > _MAX_REDUNDANCY:
                return False
            if self._slicing.per_npc and not (part and self._suits_one_npc(kernel, part)):
                return False
            if part:
                self._add(kernel, part)
        for buffer in [x for x in self._slice_buffers if self._live_ranges[x].start == self.start]:
            scope = self._slice_buffers.pop(buffer)
            self._settled_cycles += self._cost(self._moved_bytes.pop(buffer), scope)
        return True

    def cycles(self) -> float:
        """The estimate for the whole group.

        Live-in and live-out tensors are not in L1. With several rounds of slices they stay live
        from the first to the last, so they get only the LLB that the slice buffers never need.
        """
        cycles = self._engine_cycles + self._settled_cycles
        capacity = len(tensor_area(self._spec))
        room = capacity - self._peak_llb_bytes
        for buffer in sorted(self._moved_bytes, key=lambda each: each.size_bytes):
            if self._rounds == 1:
                is_on_chip = self._slice_buffers[buffer] is not Space.DDR
                fits = is_on_chip and buffer.size_bytes <= capacity
            else:
                fits = not buffer.in_ddr and buffer.size_bytes <= room
                room -= buffer.size_bytes if fits else 0
            cycles += self._cost(self._moved_bytes[buffer], Space.LLB if fits else Space.DDR)
        return cycles * self._penalty

    def _is_live_out(self, buffer: Buffer) -> bool:
        return buffer.in_ddr or self._live_ranges[buffer].stop > self._end

    def _redundancy(self, kernel: Kernel, part: Kernel) -> float:
        """The part's work, halo included, as a multiple of the slice's portion of the kernel."""
        start, stop, whole = self._portion
        return elements(part) * whole / (elements(kernel) * (stop - start))

    def _suits_one_npc(self, kernel: Kernel, part: Kernel) -> bool:
        """It writes nothing that another NPC does, and has room for a row beside L1's tensors."""
        expression, is_exact = part.expression, self._redundancy(kernel, part) == 1
        if self._is_live_out(self._buffers.of(expression.target)) and not is_exact:
            return False
        row = max(math.prod(expression.shape[axis] for axis in expression.row_axes), PANEL)
        row_bytes = sum(aligned(row * tile.dtype.size_bytes) for tile in part.tiles)
        return 2 * row_bytes <= self._spec.l1_data_bytes - l1_tensor_bytes(self._spec)

    def _add(self, kernel: Kernel, part: Kernel) -> None:
        spec, buffers, per_npc = self._spec, self._buffers, self._slicing.per_npc
        fetched_again = max(self._rounds * weight_bytes(part) - weight_bytes(kernel), 0)
        self._engine_cycles += self._rounds * task_cycles(part, spec, per_npc)
        self._engine_cycles += traffic_cycles(fetched_again, Space.WEIGHTS, spec)
        # With halos, an operand's slice buffer is longer than the result's.
        replaceable = self._slicing.outer == self._redundancy(kernel, part) == 1 and any(
            buffer not in self._moved_bytes and not self._is_live_out(buffer)
            for buffer in buffers.overwritable(kernel)
        )
        for buffer, tile in buffers.among(part.tiles):
            is_live_out = self._is_live_out(buffer)
            if is_live_out and buffer not in self._moved_bytes and not buffer.for_host:
                self._live_through_bytes -= buffer.size_bytes
            self._moved_bytes[buffer] += touched_bytes(tile)
            if not is_live_out:
                self._slice_buffers.setdefault(buffer, Space.L1 if per_npc else Space.LLB)
            elif self._rounds == 1:
                self._slice_buffers.setdefault(buffer, Space.DDR if buffer.in_ddr else Space.LLB)
        self._make_room(buffers.of(part.expression.target) if replaceable else None)

    def _make_room(self, in_place: Buffer | None) -> None:
        """Spill the live slice buffers that do not fit to the next memory, as placement will."""
        spans, capacity = self._slice.spans, len(tensor_area(self._spec))
        sizes = {buffer: spans[buffer][1] - spans[buffer][0] for buffer in self._slice_buffers}
        l1_room, llb_room = l1_tensor_bytes(self._spec), capacity
        if self._live_through_bytes <= capacity:  # Or else they are in DDR.
            llb_room -= self._live_through_bytes
        for buffer in sorted(sizes, key=lambda each: -sizes[each]):
            scope, size = self._slice_buffers[buffer], sizes[buffer]
            if buffer is in_place:
                continue
            if scope is Space.L1 and size <= l1_room:
                l1_room -= size
            elif scope is not Space.DDR and size * self._owners <= llb_room:
                self._slice_buffers[buffer], llb_room = Space.LLB, llb_room - size * self._owners
            else:
                self._slice_buffers[buffer], self.spills = Space.DDR, True
        self._peak_llb_bytes = max(self._peak_llb_bytes, capacity - llb_room)

    def _cost(self, slice_bytes: int, scope: Space) -> float:
        return traffic_cycles(slice_bytes * self._slicing.factor, scope, self._spec)
