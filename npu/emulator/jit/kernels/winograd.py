"""The native kernel for Winograd's transforms: groups of vectors times a small constant matrix.

A group's vectors lie a *tap* apart. A line may end inside its last group: the source's last vector
then stands in for those past it, and the target's are not written.

Operands: the source, the target.
Parameters: the size of each axis, of which the last two are the groups of a line and the lanes;
for the source and then the target, the strides of all but the lanes, the tap, and the offset of a
line's last vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

from npu.emulator.jit.dispatcher import DECLINED
from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Code, Value
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType

Matrix = tuple[tuple[float, ...], ...]


class WinogradForm(NamedTuple):
    """The lanes must fill whole vectors."""

    matrix: Matrix
    source_type: DType
    rank: int
    accumulates: bool = False
    wants_finite: bool = False  # It declines if the source has an infinity or a NaN.


@cached_kernel
def winograd_kernel(target: Target, form: WinogradForm) -> MachineCode:
    code, rank, lanes = Code(target, "transform", 3), form.rank, target.lanes
    addresses, parameters = words(code.arguments[0]), words(code.arguments[1])
    sizes = parameters.first(rank)
    ins, outs = ((parameters + rank + n * (rank + 1)).first(rank + 1) for n in range(2))
    total = code.variable(code.constant(0, DType.FP32, lanes))

    def group(source: Pointer, out: Pointer, number: Value) -> None:
        (in_step, in_tap, in_last), (out_step, out_tap, out_last) = ins[-3:], outs[-3:]
        taps = range(len(form.matrix[0]))
        reads = [source + (number * in_step + in_tap * i).intrinsic("smin", in_last) for i in taps]
        writes = [number * out_step + out_tap * j for j in range(len(form.matrix))]
        with code.count(sizes[-1], lanes) as lane:
            vectors = [(each + lane).load(lanes) for each in reads]
            results = [_combined(vectors, row) for row in form.matrix]
            if form.wants_finite:
                total.set(total.get() + (results[0] + results[-1]))  # They have every tap.
            for offset, result in zip(writes, results, strict=True):
                with code.when(offset <= out_last):
                    place = out + offset + lane
                    place.store(result + place.load(lanes) if form.accumulates else result)

    def nest(axis: int, source: Pointer, out: Pointer) -> None:
        with code.count(sizes[axis]) as index:
            if axis == rank - 2:
                group(source, out, index)
            else:
                nest(axis + 1, source + index * ins[axis], out + index * outs[axis])

    nest(0, Pointer.to(form.source_type, addresses[0]), Pointer.to(DType.FP32, addresses[1]))
    seen = arithmetic.reduce_lanes("add", total.get()).lane(0)
    return code.finish(code.word(0).where((seen - seen).equals(0), DECLINED))


def _combined(vectors: Sequence[Value], factors: Sequence[float]) -> Value:
    """The terms with a factor of one come first, since they need no multiplication."""
    terms = [(factor, x) for factor, x in zip(factors, vectors, strict=True) if factor]
    (factor, x), *rest = sorted(terms, key=lambda term: term[0] != 1)
    result = x if factor == 1 else x * factor
    for factor, x in rest:
        result = result + x * factor if abs(factor) == 1 else x.multiply_add(factor, result)
    return result
