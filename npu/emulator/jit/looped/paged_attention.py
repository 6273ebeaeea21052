"""The jobs of paged attention: each takes some tokens of one sequence, for one head of keys."""

from npu.emulator.jit.calls.call import Work
from npu.emulator.jit.calls.vector import layout_of, loop_work
from npu.emulator.jit.kernels.paged_attention import (
    PagedForm,
    paged_attention_kernel,
    scratch_bytes,
)
from npu.emulator.jit.llvm.target import Target
from npu.emulator.jit.looped.expressions import compute
from npu.emulator.jit.looped.grids import PagedGrid
from npu.emulator.jit.looped.jobs import JobBuilder, JobPlan
from npu.isa.dtypes import DType
from npu.isa.instructions import BLOCK_TOKENS
from npu.isa.looped.program import PagedAttention, TileLoop

_QUERIES, _BLOCKS, _TABLE, _POSITIONS, _EPILOGUE = range(5)
_GRID_AXES = (0, 2, 1)  # Among those of the result.


def paged_attention_plan(loop: TileLoop, head: PagedAttention, cpu: Target) -> JobPlan:
    job, (sequences, tokens, heads, group, size) = JobBuilder(), loop.expression.shape
    given, source = job.part(_QUERIES, head.queries, _GRID_AXES)
    given = given._replace(shape=(1, given.shape[1], 1, group, size))
    queries, home = job.dense(DType.FP32, shape := given.shape)
    job.call(loop_work(cpu, shape, (layout_of(given), layout_of(queries))), source, home)
    operands = [
        job.part(_BLOCKS, head.blocks, (None, 1, None))[1],
        job.part(_TABLE, head.table, (0, None, None))[1],
        job.part(_POSITIONS, head.positions, (0, None, 1))[1],
    ]
    form, listed = PagedForm(group, size, head.scale, head.window), head.table.shape[1]
    counts = shape[1], head.blocks.shape[0], listed
    strides = head.blocks.strides[0], head.table.strides[1], head.positions.strides[1]
    work = Work(paged_attention_kernel(cpu, form), (*counts, *strides), scratch_bytes(form))
    job.call(work, home, *operands)
    epilogue = [job.part(n, x, _GRID_AXES) for n, x in enumerate(loop.tiles) if n >= _EPILOGUE]
    parts = [(x._replace(shape=(1, x.shape[1], 1, *x.shape[3:])), at) for x, at in epilogue]
    compute(job, cpu, loop.expression, shape, (), [(queries, home), *parts], may_stage=False)
    return job.plan(PagedGrid((sequences, heads, tokens), 2 * group * size * listed * BLOCK_TOKENS))
