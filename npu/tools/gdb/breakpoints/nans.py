"""Finds the instruction that makes a NaN or an infinity."""

from typing import NamedTuple

import numpy as np

from npu.emulator.reference import Place
from npu.isa.dtypes import Array
from npu.isa.instructions import Matmul, Scatter, Vector
from npu.tools.gdb.breakpoints.taint import index_of, numbered, one_in_use, propagate
from npu.tools.gdb.debuggee.launch import Launch
from npu.tools.gdb.tile_syntax import format_index, format_value

KINDS = {"nan": "a NaN", "inf": "an infinity"}


class Before(NamedTuple):
    """The contents of an instruction's tiles before it runs, since it may overwrite them."""

    operands: list[Array]
    target: Array


def snapshot(launch: Launch, place: Place) -> Before | None:
    """Call before the instruction runs. None if it does no arithmetic that gives floats."""
    instruction = place.instruction
    reduces = isinstance(instruction, Scatter) and instruction.reduction
    if not (reduces or isinstance(instruction, Matmul | Vector)):
        return None
    if instruction.target.dtype.kind != "f":
        return None
    tiles = (instruction.target, *instruction.reads)
    target, *operands = (launch.array(tile, place.owner.npc).copy() for tile in tiles)
    return Before(operands, target)


def find(kind: str, launch: Launch, place: Place, before: Before, is_first: bool) -> str | None:
    """A message if the instruction that has just run produced a NaN or an infinity.

    One that only propagates a NaN is reported if no other has been: that NaN came with the data.
    """
    instruction, test = place.instruction, np.isnan if kind == "nan" else np.isinf
    result = launch.array(instruction.target, place.owner.npc)
    if not (found := test(result)).any():
        return None
    inherited = propagate(
        instruction, [test(each) for each in before.operands], test(before.target)
    )
    if kind == "inf" and isinstance(instruction, Vector):
        # Masks and the padding of pools are infinite on purpose.
        for scalar in instruction.scalars:
            found &= result != scalar.value
    inherited = np.broadcast_to(inherited, result.shape)
    cases = [(found & ~inherited, f"makes {KINDS[kind]}")]
    if kind == "nan" and is_first:
        cases.append((found & inherited, "is the first to use a NaN that was in memory"))
    for elements, text in cases:
        index = one_in_use(launch.program, place, elements) if elements.any() else None
        if index is not None:
            element = f"$out{format_index(index)} = {format_value(result[index])}"
            causes = _source(place, before, index) if inherited[index] else ""
            return f"this instruction {text}: {element}{causes or _causes(place, before, index)}"
    return None


def _source(place: Place, before: Before, index: tuple[int, ...]) -> str:
    """An operand's NaN that this element was computed from."""
    unmarked = [np.zeros(each.shape, np.int32) for each in (*before.operands, before.target)]
    for number, operand in enumerate(before.operands):
        *marks, target = unmarked
        marks[number] = numbered(np.isnan(operand))
        if mark := propagate(place.instruction, marks, target)[index]:
            return f", from $in{number}{format_index(index_of(mark, operand.shape))} = nan"
    return ""


def _causes(place: Place, before: Before, index: tuple[int, ...]) -> str:
    """The operands of that element, where there is one of each."""
    vector = place.instruction
    if not isinstance(vector, Vector) or any(step.reduces for step in vector.steps):
        return ""
    causes = []
    for number, operand in enumerate(before.operands):
        own = tuple(min(each, size - 1) for each, size in zip(index, operand.shape, strict=True))
        causes.append(f"$in{number}{format_index(own)} = {format_value(operand[own])}")
    return f", from {', '.join(causes)}" if causes else ""
