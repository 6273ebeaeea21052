"""Makes the program of a loop's body run all the trips of that loop in one launch."""

from dataclasses import replace
from itertools import count

from npu.compiler.ir.primitives import fixed
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.looped.lowering import loop_of
from npu.compiler.partition.stages import TRIPS, ScanForm
from npu.isa import dims
from npu.isa.instructions import Vector
from npu.isa.looped.program import (
    Item,
    LoopedProgram,
    Repeat,
    Temporary,
    TileLoop,
    buffer_of,
    buffer_tile,
)
from npu.isa.tile import Tile


def repeated(body: LoopedProgram, form: ScanForm) -> LoopedProgram:
    """(state, items, others) -> (next state, results)  becomes
    (first state, stacks of items, others) -> (last state, stacks of results)
    """
    numbers, trips = count(1 + max(map(buffer_of, body.buffers), default=0)), dims.symbol(TRIPS)
    slots = count(1 + max((each.slot for each in body.temporaries), default=0))

    def stacked(item: Tile) -> Item:
        return Item(item, buffer_tile(next(numbers), item.dtype, fixed((trips, *item.shape))))

    def copy(source: Tile, target: Tile) -> TileLoop:
        expression = Vector(target.shape, (source,), (), (), (), target, form.origin)
        return loop_of(Kernel(expression), body.spec)

    carried, scanned = form.carried, form.carried + form.scanned
    state, following = body.inputs[:carried], body.outputs[:carried]
    initial = [buffer_tile(next(numbers), each.dtype, each.shape) for each in state]
    read = list(map(stacked, body.inputs[carried:scanned]))
    written = list(map(stacked, body.outputs[carried:]))
    return replace(
        body,
        loops=(*map(copy, initial, state), *body.loops, *map(copy, following, state)),
        inputs=(*initial, *(each.whole for each in read), *body.inputs[scanned:]),
        outputs=(*state, *(each.whole for each in written)),
        temporaries=(*body.temporaries, *map(Temporary, following, slots)),
        repeat=Repeat(carried, trips, (*read, *written)),
    )
