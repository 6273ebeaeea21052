"""Orders an NPC's steps so that its three engines work at once.

An NPC issues in order, so an instruction that has to wait holds up all behind it. Each *round*
therefore starts with what is ready, and ends with the copies that later rounds need:

    product n, expression n - 1, operands of product n + 1, earlier stores, inputs of expression n

A barrier between two rounds costs little, since the next product's operands are already in L1.
"""

from collections.abc import Iterator, Sequence

from npu.compiler.lowering.tiling.steps import TileStep
from npu.isa.instructions import Instruction

Round = list[Instruction]


def rounds_of(steps: Sequence[TileStep]) -> list[Round]:
    if all(step.workspace.is_double for step in steps):
        return list(_overlapped(steps))
    return [[*s.operands, *s.product, *s.inputs, *s.expression, *s.stores] for s in steps]


def _overlapped(steps: Sequence[TileStep]) -> Iterator[Round]:
    if not steps:
        return
    yield steps[0].operands
    expression: Round = []
    stores: Round = []  # Of `expression`.
    waiting: Round = []  # Of the one before, which may run under several products.
    for number, step in enumerate(steps):
        due: Round = []
        if stores or expression:
            due, waiting = waiting, stores
        ahead = steps[number + 1].operands if number + 1 < len(steps) else []
        yield [*step.product, *expression, *ahead, *due, *step.inputs]
        expression, stores = step.expression, step.stores
    yield expression + waiting
    yield stores
