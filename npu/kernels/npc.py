"""A kernel's first parameter: the NPC that it runs on, with its memories and engines."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from numpy.typing import DTypeLike

from npu.compiler.ir import custom_form as form
from npu.compiler.ir.custom_form import Allocation, Argument, Statement, View
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType
from npu.isa.tile import Space
from npu.kernels import expressions
from npu.kernels.expressions import Value, element_type
from npu.kernels.lengths import count_of, dim_of, is_true, length_of, shape_of, stored
from npu.kernels.lines import kernel_error
from npu.kernels.recording import Printed, Recording
from npu.kernels.tiles import Tile, assign, view_of

# A loop's body is traced twice, to detect a dependence on Python's own state.
_TRACED_TRIPS = 2


class Npc:
    """The function runs once for each NPC: `npc` is this one's index, and `npcs` their number."""

    def __init__(self, recording: Recording, npcs: int) -> None:
        self.npc, self.npcs = recording.npc, npcs
        self._recording, self._view_of = recording, partial(view_of, recording)
        self._llb_count = 0
        self._print_buffers: dict[tuple[DType, Dims], Tile] = {}

    def llb(self, shape: Any, dtype: DTypeLike = "float32") -> Tile:
        """A tile that all NPCs share: the n-th call gives each of them the same one."""
        common, wanted = self._recording.common, self._allocation(Space.LLB, shape, dtype)
        if self._llb_count == len(common.named):
            common.named.append(len(common.shared))
            common.shared.append(wanted)
        number = common.named[self._llb_count]
        self._llb_count += 1
        if wanted != common.shared[number]:
            raise kernel_error("the NPCs share LLB, so each must make the same tiles of it in turn")
        return Tile(
            self._recording, Space.LLB, View("shared", number), wanted.dtype, shape_of(shape)
        )

    def l1(self, shape: Any, dtype: DTypeLike = "float32") -> Tile:
        """A tile of this NPC's L1."""
        return self._own(self._allocation(Space.L1, shape, dtype), shape_of(shape))

    def im(self, shape: Any, dtype: DTypeLike = "float32") -> Tile:
        """A tile of this NPC's IM, the accumulator memory of the matrix engine (MME)."""
        return self._own(self._allocation(Space.IM, shape, dtype), shape_of(shape))

    def dma(self, target: Tile, source: Tile) -> None:
        """Copy between DDR and LLB with sysDMA. The copy is complete at the next barrier."""
        into = self._view_of(target, "a DMA's target", Space.DDR, Space.LLB)
        other = Space.LLB if target._space is Space.DDR else Space.DDR
        out_of = self._view_of(source, f"the source of a DMA to {target._space.name}", other)
        self._recording.add(form.Move(self._recording.line(), into, out_of), into)

    def copy(self, target: Tile, source: Tile, *, broadcast: bool = False) -> None:
        """Copy between LLB and L1, or within L1, on the MTE. A `broadcast` reads LLB only once."""
        into = self._view_of(target, "a copy's target", Space.LLB, Space.L1)
        others = (Space.LLB, Space.L1) if target._space is Space.L1 else (Space.L1,)
        out_of = self._view_of(source, f"the source of a copy to {target._space.name}", *others)
        self._recording.add(form.Move(self._recording.line(), into, out_of, bool(broadcast)), into)

    def matmul(self, target: Tile, left: Tile, right: Tile, *, accumulate: Any = False) -> None:
        """Put `left @ right` in IM, or add it to what is there, on the MME."""
        into = self._view_of(target, "what the MME writes", Space.IM)
        a, b = (self._view_of(each, "what the MME reads", Space.L1) for each in (left, right))
        adds = stored(dim_of(accumulate))
        self._recording.add(form.Product(self._recording.line(), into, a, b, adds), into)

    def apply(self, function: str, *operands: object) -> Value:
        """One of the VME's functions by its name, for those that NumPy lacks, such as "erf"."""
        return expressions.apply(function, *operands)

    def barrier(self) -> None:
        """Wait for all NPCs, and for all their DMA copies."""
        self._recording.add(form.Barrier(self._recording.line()))
        self._recording.barriers += not self._recording.is_skipping

    def range(self, *bounds: Any) -> Iterator[Any]:
        """Python's `range`, but its start and stop may depend on a model's dynamic axes."""
        given = [dim_of(each) for each in bounds]
        if not 1 <= len(given) <= 3:
            raise kernel_error("k.range takes a stop, or a start, a stop and perhaps a step")
        start, stop, step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
        if not isinstance(step, int) or not step:
            raise kernel_error("a range's step must be a fixed number, and not zero")
        if isinstance(count := count_of(start, stop, step), int):
            return (length_of(start + trip * step) for trip in range(count))
        return self._loop(start, count, step)

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        """Predicate the block on a condition on lengths. Its Python is traced either way."""
        recording, count = self._recording, is_true(dim_of(condition))
        line, symbol, was_skipping = recording.line(), self._symbol(), recording.is_skipping
        recording.is_skipping = was_skipping or count == 0
        recording.blocks.append([])
        yield
        body, recording.is_skipping = tuple(recording.blocks.pop()), was_skipping
        if body:
            recording.add(form.Repeat(line, symbol, stored(count), body))

    def require(self, condition: Any, message: str) -> None:
        """Reject the shapes for which a condition on lengths does not hold."""
        holds = dim_of(condition)
        if holds == 0 and len(self._recording.blocks) == 1:
            raise kernel_error(message)
        if holds != 1:
            self._recording.add(form.Require(self._recording.line(), stored(holds), str(message)))

    def min(self, *lengths: Any) -> Any:
        return length_of(reduce(dims.minimum, map(dim_of, lengths)))

    def max(self, *lengths: Any) -> Any:
        return length_of(reduce(dims.maximum, map(dim_of, lengths)))

    def print(self, *values: object) -> None:
        """When a call ends, print these, with the values that tiles and expressions have here."""
        recording = self._recording
        if recording.common.prints is not None and not recording.is_skipping:
            parts = tuple(
                self._stage_for_print(x) if isinstance(x, Value) else str(x) for x in values
            )
            recording.common.prints.append(Printed(recording.barriers, self.npc, parts))

    def _stage_for_print(self, value: Value) -> int:
        """The card cannot print, so stage the value in LLB, to become a hidden output."""
        recording, dtype, shape = self._recording, value._dtype, value._shape
        common, line, lengths = recording.common, recording.line(), tuple(map(stored, shape))
        staged = Tile(recording, Space.LLB, View("shared", len(common.shared)), dtype, shape)
        common.shared.append(Allocation(line, "llb", dtype, lengths))
        if isinstance(value, Tile) and value._space is Space.DDR:
            self.dma(staged, value)
        elif isinstance(value, Tile) and value._space is Space.L1:
            self.copy(staged, value)
        else:
            if (dtype, shape) not in self._print_buffers:
                allocation = Allocation(line, "l1", dtype, lengths)
                self._print_buffers[dtype, shape] = self._own(allocation, shape)
            near = self._print_buffers[dtype, shape]
            if isinstance(value, Tile) and value._space is Space.LLB:
                self.copy(near, value)
            else:
                assign(near, value)
            self.copy(staged, near)
        common.hidden.append((Argument("printed", dtype, lengths), staged._view))
        return len(common.hidden) - 1

    def _allocation(self, space: Space, shape: Any, dtype: DTypeLike) -> Allocation:
        if len(self._recording.blocks) > 1:
            raise kernel_error(
                "a tile lasts until the kernel ends; make it before k.range or k.when"
            )
        memory: Any = space.value
        lengths = tuple(map(stored, shape_of(shape)))
        return Allocation(self._recording.line(), memory, element_type(dtype), lengths)

    def _own(self, allocation: Allocation, shape: Dims) -> Tile:
        view = View("own", len(self._recording.own))
        self._recording.own.append(allocation)
        return Tile(self._recording, Space(allocation.memory), view, allocation.dtype, shape)

    def _symbol(self) -> str:
        """A loop counter's name, from its position: unique, yet equal in each trace of the loop."""
        return "_trip" + "_".join(str(len(block)) for block in self._recording.blocks)

    def _loop(self, start: Dim, count: Dim, step: int) -> Iterator[Any]:
        recording, symbol = self._recording, self._symbol()
        line, depth = recording.line(), len(recording.blocks)
        bodies: set[tuple[Statement, ...]] = set()
        for _ in range(_TRACED_TRIPS):
            recording.blocks.append([])
            yield length_of(start + dims.symbol(symbol) * step)
            if len(recording.blocks) != depth + 1:
                raise kernel_error(LEFT_EARLY)
            bodies.add(tuple(recording.blocks.pop()))
        if len(bodies) > 1:
            raise kernel_error(
                "this loop's trips differ in more than its counter, and their number is known "
                "only at run time; compute what changes from the counter, as in tiles[i % 2]"
            )
        recording.add(form.Repeat(line, symbol, stored(count), bodies.pop()))


LEFT_EARLY = "break or return leaves a k.range over a dynamic axis; use k.when in their place"
