"""The native kernel for a gather or a scatter: checks each index, and moves that row.

A loop kernel moves a row, unless rows are single elements, for which a call would cost too much.

Operands: the source, the indices, the target, a word with the loop kernel's address.
Parameters: the count of indices and their stride; the lowest good index; the table's rows; the
bytes from row to row in the source and in the target; the loop kernel's parameters.
"""

from typing import NamedTuple

from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Code, Value
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.status import Status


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
    with code.count(count) as position:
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


def _move_element(dtype: DType, reduction: str | None, source: Value, target: Value) -> None:
    value, place = Pointer.to(dtype, source).load(), Pointer.to(dtype, target)
    place.store(arithmetic.apply(reduction, dtype, [place.load(), value]) if reduction else value)
