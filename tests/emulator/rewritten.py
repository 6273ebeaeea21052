"""What is left of a program after the JIT's rewrites, in a form that the verifier's checks take."""

from dataclasses import fields, replace

from npu.emulator.jit.rewrites.copy_propagation import without_copies
from npu.emulator.jit.rewrites.gemm_merging import with_whole_lines
from npu.isa.instructions import Vector
from npu.isa.program import Phase


def as_the_jit_runs_it(program):
    """Each instruction is a phase of its own. Its operands may now be in any memory."""
    phases = []
    for operation in with_whole_lines(without_copies(program)):
        instruction = operation.instruction
        if isinstance(instruction, Vector):
            operands = {"inputs": operation.reads}
        else:  # The operands are the first fields.
            names = (field.name for field in fields(instruction))
            operands = dict(zip(names, operation.reads, strict=False))
        own = (replace(instruction, target=operation.target, **operands),)
        npc = operation.npc
        phases.append(Phase(own) if npc is None else Phase(npcs=(*[()] * npc, own)))
    return replace(program, phases=tuple(phases))
