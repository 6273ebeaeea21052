"""Software pipelining: overlaps an NPC's iterations, so that its three engines work at once.

An NPC issues in order, so an instruction that stalls holds up all behind it. Each *round* of the
pipeline therefore starts with what is ready, and ends with the copies that later rounds need:

    product n, expression n - 1, operands of product n + 1, earlier stores, inputs of expression n

A barrier between two rounds costs little, since the next product's operands are already in L1.
"""

from collections.abc import Iterator, Sequence

from npu.compiler.lowering.tiling.iterations import Iteration
from npu.isa.instructions import Instruction

Round = list[Instruction]


def rounds_of(iterations: Sequence[Iteration], stages: int) -> list[Round]:
    if stages > 1:
        return list(_attention([iterations[stage::stages] for stage in range(stages)]))
    if all(iteration.buffers.is_double for iteration in iterations):
        return list(_overlapped(iterations))
    return [iteration.instructions for iteration in iterations]


def _attention(stages: Sequence[Sequence[Iteration]]) -> Iterator[Round]:
    """Under block n's softmax, the MME has the second product of n - 1 and the scores of n + 1."""
    if not stages[0]:
        return
    blocks, nothing = range(len(stages[0])), Iteration(stages[0][0].buffers)

    def at(stage: int, block: int) -> Iteration:
        return stages[stage][block] if block in blocks else nothing

    for n in range(-2, len(blocks) + 1):
        before, after = at(2, n - 1), at(0, n + 1)
        yield [
            *(*at(1, n).expression, *before.product, *after.product),
            *(*before.inputs, *after.inputs, *at(1, n + 1).inputs),
            *(*at(2, n).operands, *at(0, n + 2).operands),
            *(*before.expression, *after.expression, *before.stores),
        ]


def _overlapped(iterations: Sequence[Iteration]) -> Iterator[Round]:
    if not iterations:
        return
    yield iterations[0].operands
    expression: Round = []
    stores: Round = []  # Of `expression`.
    waiting: Round = []  # Of the one before, which may run under several products.
    for number, iteration in enumerate(iterations):
        due: Round = []
        if stores or expression:
            due, waiting = waiting, stores
        ahead = iterations[number + 1].operands if number + 1 < len(iterations) else []
        yield [*iteration.product, *expression, *ahead, *due, *iteration.inputs]
        expression, stores = iteration.expression, iteration.stores
    yield expression + waiting
    yield stores
