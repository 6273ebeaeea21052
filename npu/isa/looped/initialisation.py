"""Definite initialisation of a looped program, for all lengths.

A buffer may be read only once all of it has been written, and every output must be by the end.
Writes that abut are merged until they are the whole buffer. Writing a temporary ends the life of
the others in its slot. A trip reads nothing on the chip that it has not put there itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.looped.program import (
    Conditions,
    LoopedProgram,
    TileLoop,
    Update,
    base_and_offset,
    buffer_of,
)
from npu.isa.tile import Space, Tile
from npu.isa.verification.verifier import require

_Axes = tuple[tuple[Dim, Dim], ...]  # Each stride in bytes, with its length.


class _Block(NamedTuple):
    """A set of bytes of one buffer."""

    offset: Dim
    axes: _Axes
    pitches: tuple[int, ...] = ()  # Typical strides of its tensor, which no axis should run past.


def check_initialisation(program: LoopedProgram, needs: Conditions) -> None:
    """Raises ValueError. The loops must be well formed."""
    state = _State(program, needs)
    state.follow(program.loops[: program.repeated_from])
    given = set(map(buffer_of, program.inputs))
    before = set(filter(state.is_whole, map(buffer_of, program.outputs)))
    items = {buffer_of(item): buffer_of(whole) for item, whole in program.items}
    for _ in range(2 if program.repeat else 0):  # The second pass finds what the first one left.
        state.whole -= items.keys()
        state.whole |= {item for item, whole in items.items() if whole in given}
        state.parts.clear()
        state.follow(program.loops[program.repeated_from :])
        require(all(map(state.is_whole, items)), "nothing writes all of an item")
    written = before | set(items.values())  # It may make no pass.
    for number, tile in enumerate(program.outputs):
        require(buffer_of(tile) in written, f"nothing writes all of output {number}, {tile}")


class _State:
    def __init__(self, program: LoopedProgram, needs: Conditions) -> None:
        self._needs = needs
        constant = [*program.inputs, *(each.tile for each in program.literals)]
        read_only = [item for item, whole in program.items if whole in program.inputs]
        others = [*program.outputs, *(x[0] for x in (*program.temporaries, *program.items))]
        stacks = [whole for _, whole in program.items]  # They are written through their items.
        self._sizes = {buffer_of(x): x.size_bytes for x in others if x not in read_only + stacks}
        self._slots = {buffer_of(tile): slot for tile, slot in program.temporaries}
        self._owners: dict[int, int] = {}
        empty = [x for x in others if x.size == 0]
        self.whole = set(map(buffer_of, constant + empty))
        self.parts: dict[int, list[_Block]] = {}

    def follow(self, loops: Sequence[TileLoop]) -> None:
        for loop in loops:
            target = loop.expression.target
            writable = target.space is Space.DDR and buffer_of(target) in self._sizes
            require(writable, f"it writes {target}, which is read-only")
            for number, tile in enumerate(loop.reads):
                if tile.space is Space.DDR:
                    self._read(loop, tile, is_elementwise=number >= len(loop.head_operands))
            self._write(target, initialises=not isinstance(loop.head, Update))

    def _read(self, loop: TileLoop, tile: Tile, is_elementwise: bool) -> None:
        target = loop.expression.target
        (buffer, offset), (written, start) = map(base_and_offset, (tile.address, target.address))
        require(self.is_whole(buffer), f"it reads {tile}, part of which is uninitialised")
        if buffer == written or self._slots.get(buffer, -1) == self._slots.get(written):
            # A trip loads its own elements before it stores them, and touches no others.
            is_same = offset == start and tile[2:] == target[2:]
            in_place = is_elementwise and is_same and not isinstance(loop.head, Update)
            require(in_place, f"the target overlaps the operand {tile}")

    def _write(self, target: Tile, initialises: bool) -> None:
        buffer, offset = base_and_offset(target.address)
        if (slot := self._slots.get(buffer)) is not None:
            if (owner := self._owners.get(slot, buffer)) != buffer:
                self.whole.discard(owner)
                self.parts.pop(owner, None)
            self._owners[slot] = buffer
        if buffer in self.whole or not initialises:
            return
        size = target.dtype.size_bytes
        axes = [(1, size), *zip([x * size for x in target.strides], target.shape, strict=True)]
        pitches = tuple(dims.typical(stride) for stride, _ in axes)
        block = _Block(offset, tuple(axis for axis in axes if axis[1] != 1), pitches)
        if _flattened(block) == _Block(0, _merged([(1, self._sizes[buffer])])):
            self.whole.add(buffer)
        else:
            _push(self.parts.setdefault(buffer, []), block)

    def is_whole(self, buffer: int) -> bool:
        """A contiguous range from its start counts, on condition that it reaches the end."""
        if buffer not in self.whole:
            parts: list[_Block] = []
            for block in self.parts.get(buffer, ()):  # Some may have been reshaped.
                _push(parts, _flattened(block), _flattened)
            match parts:
                case [_Block(0, () | ((1, _),) as axes)]:
                    self._needs.at_least(axes[0][1] if axes else 1, self._sizes[buffer])
                    self.whole.add(buffer)
        return buffer in self.whole


def _push(
    parts: list[_Block], block: _Block, tidied: Callable[[_Block], _Block] = lambda block: block
) -> None:
    """The parts of a concatenation are written in order, so only the last two can be joined."""
    parts.append(block)
    while len(parts) > 1 and (joined := _joined(*parts[-2:])):
        parts[-2:] = [tidied(joined)]


def _flattened(block: _Block) -> _Block:
    return _Block(block.offset, _merged(block.axes))


def _merged(axes: Sequence[tuple[Dim, Dim]]) -> _Axes:
    merged: list[tuple[Dim, Dim]] = []
    for stride, length in sorted(axes, key=lambda axis: dims.typical(axis[0])):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0], merged[-1][1] * length
        elif length != 1:
            merged.append((stride, length))
    return tuple(merged)


def _joined(a: _Block, b: _Block) -> _Block | None:
    """Their union, if `b` goes on where `a` ends along some axis, and they are otherwise alike."""
    gap, ours, theirs = b.offset - a.offset, dict(a.axes), dict(b.axes)
    if len(ours) < len(a.axes) or len(theirs) < len(b.axes):
        return None
    for stride in (*ours, *theirs, gap):  # The last is for an axis on which both are one long.
        first, second = ours.get(stride, 1), theirs.get(stride, 1)
        others = {x: length for x, length in ours.items() if x != stride}
        step, extent = dims.typical(stride), dims.typical((first + second) * stride)
        abuts = gap == first * stride and not any(step < pitch < extent for pitch in a.pitches)
        if abuts and others | {stride: second} == theirs | {stride: second}:
            return _Block(a.offset, (*others.items(), (stride, first + second)), a.pitches)
    return None
