"""Looped programs as text."""

from collections.abc import Iterator

from npu.isa.disassembler import format_expression
from npu.isa.looped.program import (
    Attention,
    Lookup,
    LoopedProgram,
    PagedAttention,
    Product,
    TileLoop,
    Update,
)


def disassemble_looped(program: LoopedProgram) -> Iterator[str]:
    """The lines of a listing: what a launch must meet, and then a line for each loop."""
    for margin, extent in program.conditions:
        yield f"require {margin} >= 0{'' if extent == 1 else f' unless {extent} == 0'}"
    for number, loop in enumerate(program.loops):
        if program.repeat and number == program.repeat.start:
            yield f"repeat {program.passes} times"
        yield f"{'  ' * (number >= program.repeated_from)}{format_loop(loop)}"


def format_loop(loop: TileLoop) -> str:
    expression, first = loop.expression, []
    match loop.head:
        case Product(left, right):
            encoding = f" as {loop.head.encoding}" if loop.head.encoding else ""
            first = [f"{left} x {right}{encoding}{' approximate' if loop.head.approximate else ''}"]
        case Attention(queries, keys, values) as head:
            softmax = format_expression(
                head.softmax, [f"{head.score_type.name}({queries} x {keys})"]
            )
            first = [f"{head.weight_type.name} {softmax} x {values}"]
        case PagedAttention(queries, blocks, table, positions, scale, window):
            seen = f"the last {window} " if window else ""
            first = [
                f"{queries} x {scale:.6g} attends to {seen}{blocks} at {table} up to {positions}"
            ]
        case Lookup(table, indices):
            first = [f"{table} at {indices}"]
    place = f"{expression.target} "
    if isinstance(loop.head, Update):
        place += f"at {loop.head.indices} {loop.head.reduction or ''}"
    capacity = "x".join(str(each) for each in loop.capacity if each)
    text = f"loop by {capacity}: {place}= {format_expression(expression, first)}"
    return f"{text}  ; {expression.origin!r}" if expression.origin else text
