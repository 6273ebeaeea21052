"""The kernel for a gather: checks each index, and has a copy kernel move that row.

Operands: the table, the indices, the target, a word with the copy kernel's address.
Parameters: the count of indices and their stride; the table's rows; the bytes from row to row in
the table and in the target; the copy kernel's parameters.
"""

from functools import cache

from npu.emulator.jit.code import Code
from npu.emulator.jit.conversions import cast
from npu.emulator.jit.pointers import Pointer, words
from npu.emulator.jit.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.status import Status


@cache
def gather_kernel(target: Target, index_type: DType) -> MachineCode:
    code = Code(target, "gather", 3)
    addresses, parameters, detail = map(words, code.arguments)
    table, indices, out = addresses.first(3)
    count, index_stride, table_rows, table_step, out_step = parameters.first(5)
    copy = words(addresses[3]).load()
    row_addresses = words(code.local_words(2))
    with code.count(count) as position:
        index = cast(Pointer.to(index_type, indices)[position * index_stride], DType.INT64)
        with code.when((index < -table_rows) | (index >= table_rows)):
            detail.store(index)
            code.return_early(int(Status.BAD_INDEX))
        row_addresses[0] = table + index.where(index >= 0, index + table_rows) * table_step
        row_addresses[1] = out + position * out_step
        code.call_address(copy, row_addresses.address, (parameters + 5).address, detail.address)
    return code.finish(0)
