"""Puts a right operand that is not a packed weight in panels, as the GEMM takes it."""

from npu.emulator.jit.calls.call import Predicate, after
from npu.emulator.jit.calls.vector import copy_work
from npu.emulator.jit.llvm.target import Target
from npu.emulator.jit.looped.jobs import JobBuilder, Part
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD
from npu.isa.tile import Tile

# Rows of a right operand that lie further apart evict each other from the cache.
_MAX_PITCH_IN_PLACE = 128


def _together(dtype: DType) -> int:
    return QUAD if dtype in BYTE_TYPES else 1


def is_in_panels(right: Tile) -> bool:
    """Whether a right operand that is not packed can be multiplied where it is."""
    *_, pitch, step = right.strides
    is_near = isinstance(pitch, int) and 0 <= pitch <= _MAX_PITCH_IN_PLACE
    is_whole = dims.quotient(right.shape[-1], PANEL) is not None
    return is_near and is_whole and step == 1 and _together(right.dtype) == 1


def in_panels(
    job: JobBuilder, cpu: Target, part: Part, pitch: int, once: Predicate | None = None
) -> Part:
    """(batch..., depth, columns) copied to scratch, with the depths of a quad side by side.

    Gives it as (batch..., words, pitch).
    """
    (source, origin), once = part, once or Predicate()
    (*batch, depth, columns), together = source.shape, _together(source.dtype)
    words = (depth + together - 1) // together
    local, home = job.dense(source.dtype, (*batch, words, pitch))
    for offset in range(together):
        count = (depth + (together - 1 - offset)) // together
        rows = source.sliced(-2, 0, count, together)
        target = local.sliced(-2, 0, count).sliced(-1, 0, columns, together)
        start = after(origin, offset * source.strides[-2] * source.dtype.size_bytes)
        predicate = once if offset == together - 1 else once._replace(sets=0)
        job.call(copy_work(cpu, rows, target), start, after(home, offset), predicate=predicate)
    return local, home
