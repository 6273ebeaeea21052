"""Programs as text."""

from collections.abc import Iterator, Sequence

from npu.isa.instructions import Copy, Gather, Instruction, Matmul, Scatter, Vector
from npu.isa.program import Program


def disassemble(program: Program) -> Iterator[str]:
    """The lines of a listing, phase by phase and list by list."""
    for number, phase in enumerate(program.phases):
        yield f"phase {number}"
        for owner in phase.lists:
            yield f"  {owner.name}"
            for instruction in owner.instructions:
                yield f"    {format_instruction(instruction)}"


def format_instruction(instruction: Instruction) -> str:
    match instruction:
        case Copy(source, target):
            text = f"copy   {target} = {source}{' broadcast' if instruction.broadcast else ''}"
        case Gather(table, indices, target):
            text = f"gather {target} = {table} at {indices}"
        case Scatter(updates, indices, target, reduction):
            text = f"scatter {target} at {indices} {reduction or ''}= {updates}"
        case Matmul(left, right, target, accumulate):
            text = f"matmul {target} {'+=' if accumulate else '='} {left} x {right}"
            text += f" as {instruction.encoding}" if instruction.encoding else ""
            text += f" from {instruction.lead}" if instruction.lead else ""
            text += " approximate" if instruction.approximate else ""
        case Vector():
            text = f"vector {instruction.target} = {format_expression(instruction)}"
    return f"{text}  ; {instruction.origin!r}" if instruction.origin else text


def format_expression(vector: Vector, first: Sequence[str] = ()) -> str:
    """`{v0: l1@0x0 FP16 [4,8], v1: FP32 0.0, v2: max(v0, v1)}`; the last value is the result."""
    values = [*first, *map(str, vector.inputs)]
    values += [f"{scalar.dtype.name} {scalar.value}" for scalar in vector.scalars]
    for step in vector.steps:
        name = step.dtype.name if step.function == "cast" else step.function
        if step.function in ("bitcast", "saturate"):
            name = f"{step.function}_{step.dtype.name}"
        if step.reduces:
            name = f"reduce_{name}{list(vector.row_axes)}"
        values.append(f"{name}({', '.join(f'v{each}' for each in step.operands)})")
    return "{" + ", ".join(f"v{number}: {text}" for number, text in enumerate(values)) + "}"
