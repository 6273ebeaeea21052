"""The native kernel for a gather or a scatter: checks each index, and moves that row.

A loop kernel moves a row, unless rows are single elements, for which a call would cost too much.

Operands: the source, the indices, the target, a word with the loop kernel's address.
Parameters: the count of indices and their stride; the lowest good index; the table's rows; the
bytes from row to row in the source and in the target; the loop kernel's parameters.
"""

from typing import NamedTuple

from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Code, Value, Variable
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.status import Status

_UNROLLED = 8


class GatherForm(NamedTuple):
    index_type: DType
    scatters: bool  # The table is the target, and not the source.
    reduction: str | None
    element: DType | None  # The type of a row that is one element.


@cached_kernel
def gather_kernel(target: Target, form: GatherForm) -> MachineCode:
    code = Code(target, "gather", 3)
    addresses, parameters, detail = map(words, code.arguments)
    source, indices, out = addresses.first(3)
    count, index_stride, lowest, table_rows, source_step, out_step = parameters.first(6)
    loop = words(addresses[3]).load()
    row_addresses = words(code.local_words(3))
    done = code.variable(0)
    if form.element and not form.scatters:
        with code.when(index_stride.equals(1) & out_step.equals(form.element.size_bytes)):
            listed, results = Pointer.to(form.index_type, indices), Pointer.to(form.element, out)
            _gather_dense(source, source_step, table_rows, listed, results, count, done)
    with code.count(count - done.get()) as later:
        position = done.get() + later
        index = cast(Pointer.to(form.index_type, indices)[position * index_stride], DType.INT64)
        with code.when((index < lowest) | (index >= table_rows)):
            detail.store(index)
            code.return_early(int(Status.BAD_INDEX))
        row = index.where(index >= 0, index + table_rows)
        read, written = (position, row) if form.scatters else (row, position)
        new, old = source + read * source_step, out + written * out_step
        if form.element:
            _move_element(form.element, form.reduction, new, old)
        else:
            for number, address in enumerate((old, new, old) if form.reduction else (new, old)):
                row_addresses[number] = address
            code.call_address(loop, row_addresses.address, (parameters + 6).address, detail.address)
    return code.finish(0)


def _gather_dense(
    table: Value,
    row_bytes: Value,
    rows: Value,
    indices: Pointer,
    results: Pointer,
    count: Value,
    done: Variable,
) -> None:
    """The fast path, for dense indices and results. It takes half the time of the general loop.

    It leaves that loop the last few elements, and all from the first index that is negative or bad.
    """
    with table.code.repeat() as blocks:
        first = done.get()
        blocks.leave_if(first + _UNROLLED > count)
        for offset in range(_UNROLLED):
            row = cast((indices + first)[offset], DType.INT64)
            blocks.leave_if(cast(row, DType.UINT64) >= cast(rows, DType.UINT64))
            (results + first)[offset] = Pointer.to(results.dtype, table + row * row_bytes).load()
            done.set(first + (offset + 1))


def _move_element(dtype: DType, reduction: str | None, source: Value, target: Value) -> None:
    value, place = Pointer.to(dtype, source).load(), Pointer.to(dtype, target)
    place.store(arithmetic.apply(reduction, dtype, [place.load(), value]) if reduction else value)
