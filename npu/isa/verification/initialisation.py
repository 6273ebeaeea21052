"""Definite initialisation: proves that no byte left by an earlier launch can affect this one.

Memories are not cleared between launches. At the start only the weights, inputs and literals
are initialised. The check follows the program in order, and tracks the initialised bytes of each
memory. An instruction may read only those, and at the end they must include every output.

Indices are data, so a gather counts as reading its whole table. So does a scatter, whose table
keeps its old bytes in the rows that are not listed.

The one exception is the MME, which takes whole panels. Padding columns of its right operand may be
uninitialised. The same columns of the sums are then uninitialised too, so nothing can use them.
"""

import numpy as np

from npu.isa.disassembler import format_instruction
from npu.isa.dtypes import Array, DType
from npu.isa.instructions import PANEL, Instruction, Matmul, Scatter
from npu.isa.program import Program
from npu.isa.tile import NPC_SPACES, SHARED_SPACES, Space, Tile
from npu.isa.verification.byte_sets import ByteSet

_Memories = dict[Space, ByteSet]


def find_uninitialised_use(program: Program) -> str | None:
    """Describe the first read of uninitialised bytes, or an output that has some.

    The instructions must be well formed, and the phases free of races: then the order in which the
    lists of a phase are followed does not matter.
    """
    shared = {space: ByteSet(program.size_of(space)) for space in SHARED_SPACES}
    ddr = shared[Space.DDR]
    literals = (Tile.dense(Space.DDR, at, DType.UINT8, (len(x),)) for at, x in program.literals)
    for tile in (*program.inputs, *literals):
        if tile.size:
            ddr.add(tile)

    by_npc: dict[int | None, _Memories] = {None: shared}
    for number, phase in enumerate(program.phases):
        for name, npc, instructions in phase.lists:
            if npc not in by_npc:
                by_npc[npc] = shared | {x: ByteSet(program.size_of(x)) for x in NPC_SPACES}
            memories = by_npc[npc]
            for instruction in instructions:
                if (tile_read := _follow(instruction, memories)) is not None:
                    return (
                        f"phase {number}, {name}: it reads {tile_read}, part of which is "
                        f"uninitialised: {format_instruction(instruction)}"
                    )

    for number, tile in enumerate(program.outputs):
        end = tile.address + tile.size_bytes
        if (address := ddr.first_missing(tile.address, end)) < end:
            element = (address - tile.address) // tile.dtype.size_bytes
            return f"nothing writes element {element} of output {number}, {tile}"
    return None


def _follow(instruction: Instruction, memories: _Memories) -> Tile | None:
    """Record what it writes, or return an operand that it may not read."""
    if isinstance(instruction, Matmul):
        return _follow_matmul(instruction, memories)
    for tile in instruction.reads:
        if not _is_initialised(tile, memories):
            return tile
    target = instruction.target
    if isinstance(instruction, Scatter) and not _is_initialised(target, memories):
        return target
    memories[target.space].add(target)
    return None


def _is_initialised(tile: Tile, memories: _Memories) -> bool:
    return tile.space is Space.WEIGHTS or memories[tile.space].covers(tile)


def _follow_matmul(matmul: Matmul, memories: _Memories) -> Tile | None:
    """A product of which no sum would be initialised is rejected here, and not where it is used."""
    right, sums = matmul.right, matmul.target
    results = memories[sums.space]
    if not _is_initialised(matmul.left, memories):
        return matmul.left
    is_whole = _is_initialised(right, memories)
    if matmul.encoding and not is_whole:
        return right
    if is_whole and (not matmul.accumulate or results.covers(sums)):
        results.add(sums)
        return None

    initialised = np.True_ if is_whole else _whole_columns(matmul, memories[right.space])
    if not initialised.any():
        return right
    if matmul.accumulate and not (initialised := initialised & results.elements(sums)).any():
        return sums
    results.assign(sums, np.asarray(initialised))
    return None


def _whole_columns(matmul: Matmul, memory: ByteSet) -> Array:
    """(batch, 1, columns): whether the right operand's column is initialised at every depth.

    The places of the first and last quads that lie outside the depth count for nothing.
    """
    batch, panels, words, _ = matmul.right.shape
    quads = memory.elements(matmul.right).reshape(batch, panels, words, PANEL, -1)
    by_depth = quads.transpose(0, 2, 4, 1, 3).reshape(batch, -1, panels * PANEL)
    return np.asarray(by_depth[:, matmul.lead :][:, : matmul.depth].all(1, keepdims=True))
