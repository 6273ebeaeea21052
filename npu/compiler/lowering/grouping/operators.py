"""Operators, the units of graph scheduling, and the order that they execute in.

An operator is the kernels that fill one buffer: a convolution and its padding, or all the parts of
a concatenation. Nothing writes the buffer afterwards, so any topological order is valid.
"""

from collections.abc import Sequence
from itertools import accumulate

from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel

Operator = tuple[Kernel, ...]


def find_operators(kernels: Sequence[Kernel], buffers: Buffers) -> list[Operator]:
    """Where the kernels of several buffers are interleaved, they make one operator."""
    results = [buffers.of(kernel.expression.target) for kernel in kernels]
    last_write = {buffer: time for time, buffer in enumerate(results)}
    operators = []
    start = end = 0
    for time, buffer in enumerate(results):
        end = max(end, last_write[buffer])
        if time == end:
            operators.append(tuple(kernels[start : end + 1]))
            start = end + 1
    return operators


def live_ranges_of(operators: Sequence[Operator], buffers: Buffers) -> dict[Buffer, range]:
    timed = ((time, kernel) for time, operator in enumerate(operators) for kernel in operator)
    return buffers.live_ranges(timed)


def live_bytes(operators: Sequence[Operator], buffers: Buffers, after: bool = False) -> list[int]:
    """The bytes of live intermediate tensors during each operator, or just `after` it."""
    changes = [0] * (len(operators) + 1)
    for buffer, live_range in live_ranges_of(operators, buffers).items():
        if not buffer.for_host:
            changes[live_range.start] += buffer.size_bytes
            changes[live_range.stop - after] -= buffer.size_bytes
    return list(accumulate(changes[:-1]))


def reordered(operators: list[Operator], buffers: Buffers) -> list[Operator]:
    """The operators in depth-first order, if that lowers the peak of live bytes.

    As in Sethi-Ullman numbering, an operator's first source is the one whose peak most exceeds its
    result.
    """
    writer: dict[Buffer, int] = {}
    sources: list[list[int]] = []
    left: list[int] = []
    needs: list[int] = []
    for number, operator in enumerate(operators):
        touched = buffers.among(tile for kernel in operator for tile in kernel.tiles)
        earlier = sorted({writer[buffer] for buffer, _ in touched if buffer in writer})
        sources.append(sorted(earlier, key=lambda each: left[each] - needs[each]))
        results = {buffers.of(kernel.expression.target) for kernel in operator}
        writer.update(dict.fromkeys(results, number))
        left.append(sum(buffer.size_bytes for buffer in results if not buffer.for_host))
        held = need = 0
        for each in sources[-1]:
            need, held = max(need, held + needs[each]), held + left[each]
        needs.append(max(need, held + left[-1]))

    read = {each for some in sources for each in some}
    stack = [number for number in reversed(range(len(operators))) if number not in read]
    order: dict[int, Operator] = {}
    while stack:
        if waiting := [each for each in reversed(sources[stack[-1]]) if each not in order]:
            stack += waiting
        else:
            number = stack.pop()
            order.setdefault(number, operators[number])
    orders = operators, list(order.values())
    return min(orders, key=lambda each: max(live_bytes(each, buffers), default=0))
