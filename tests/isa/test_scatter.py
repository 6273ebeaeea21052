"""The scatter instruction: what the verifier refuses, and what both executors do."""

from dataclasses import replace

import numpy as np
import pytest

from npu.emulator.jit.executor import JitExecutor
from npu.emulator.reference import ReferenceExecutor
from npu.errors import ProgramError
from npu.isa.disassembler import format_instruction
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Scatter
from npu.isa.program import Phase
from npu.isa.status import LaunchResult, Status, StatusWord
from npu.isa.verification.verifier import verify
from tests.support.programs import DDR_BYTES, elements, new_memory, on_npcs, program, tile

pytestmark = pytest.mark.usefixtures("preloaded")

UPDATES, INDICES = tile("llb", 0, 4, 3), tile("llb", 512, 4, dtype=DType.INT32)
TABLE = tile("ddr", 64, 5, 3)
SCATTER = Scatter(UPDATES, INDICES, TABLE, "add", "put")
HALVES = {"updates": UPDATES._replace(dtype=DType.FP16), "target": TABLE._replace(dtype=DType.FP16)}

both_executors = pytest.mark.parametrize("executor", [JitExecutor, ReferenceExecutor])


def outgoing(*instructions):
    return program(Phase(dma_out=instructions))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"target": tile("ddr", DDR_BYTES - 56, 5, 3)}, "overrun"),
        ({"target": TABLE._replace(strides=(-9, 1))}, "overrun"),
        ({"target": TABLE._replace(strides=(0, 1))}, "overlaps itself"),
        ({"target": tile("weights", 0, 5, 3)}, "no link"),
        ({"target": tile("llb", 1024, 5, 3)}, "no link"),
        ({"target": tile("ddr", 0)}, "wrong rank"),
        ({"target": tile("ddr", 0, 5, 4)}, "shapes differ"),
        ({"updates": tile("ddr", 1024, 4, 3)}, "no link"),
        ({"updates": UPDATES._replace(dtype=DType.INT32)}, "types differ"),
        ({"indices": INDICES._replace(shape=(5,))}, "shapes differ"),
        ({"indices": INDICES._replace(address=(8 << 20) - 8)}, "overrun"),
        ({"indices": INDICES._replace(dtype=DType.UINT8)}, "indices must be"),
        ({"reduction": "div"}, "not a reduction"),
        ({"reduction": ""}, "not a reduction"),
        (HALVES, "cannot accumulate in FP16"),
        (
            {
                "updates": UPDATES.viewed((1 << 30, 3), (0, 1)),
                "indices": INDICES.viewed((1 << 30,), (0,)),
            },
            "too many elements",
        ),
    ],
)
def test_a_malformed_scatter_is_refused(changes, problem):
    verify(outgoing(SCATTER))
    with pytest.raises(ProgramError, match=problem):
        verify(outgoing(replace(SCATTER, **changes)))


def test_an_npc_cannot_scatter():
    local = Scatter(
        tile("l1", 0, 4, 3), tile("l1", 512, 4, dtype=DType.INT32), tile("llb", 0, 5, 3), None
    )
    with pytest.raises(ProgramError, match=r"only dma\.out can scatter"):
        verify(program(on_npcs([local])))


@pytest.mark.parametrize(
    "others",
    [
        Phase(dma_in=(Copy(TABLE.along(0, range(4, 5)), tile("llb", 4096, 1, 3)),)),
        on_npcs([Copy(tile("l1", 0, 4, dtype=DType.INT32), INDICES)]),
        on_npcs([Copy(tile("l1", 0, 4, 3), UPDATES)]),
    ],
)
def test_no_other_list_may_read_any_row_of_its_table_or_write_its_operands(others):
    with pytest.raises(ProgramError, match="a race"):
        verify(program(replace(others, dma_out=(SCATTER,))))


@both_executors
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    ("reduction", "column"),
    [
        (None, [2, 3, 2, 2, 7]),
        ("add", [2, 11, 2, 2, 9]),
        ("mul", [2, 30, 2, 2, 14]),
        ("max", [2, 5, 2, 2, 7]),
        ("min", [2, 1, 2, 2, 2]),
    ],
)
def test_repeated_indices_take_effect_in_order(executor, width, reduction, column):
    memory = new_memory()
    elements(memory, TABLE)[...] = 2
    elements(memory, INDICES)[...] = [1, -1, -4, 1]
    elements(memory, UPDATES)[...] = [[5], [7], [1], [3]]
    updates, table = (each.along(1, range(width)) for each in (UPDATES, TABLE))
    scatter = Scatter(updates, INDICES, table, reduction)
    assert executor(outgoing(scatter)).run(memory, StatusWord()) == LaunchResult()
    assert elements(memory, TABLE).T.tolist() == [column] * width + [[2] * 5] * (3 - width)


@both_executors
@pytest.mark.parametrize("index", [5, -6, np.iinfo(np.int32).min])
def test_an_index_out_of_range_stops_it_before_it_writes_there(executor, index):
    memory = new_memory()
    elements(memory, UPDATES)[...] = 1
    elements(memory, INDICES)[...] = [index, 0, 1, 2]
    outcome = executor(outgoing(SCATTER)).run(memory, StatusWord())
    assert outcome == LaunchResult(Status.BAD_INDEX, "put", index, range(-5, 5))
    assert not memory.ddr.any()


def test_it_is_listed_and_counted_by_the_rows_that_it_moves():
    assert format_instruction(SCATTER) == (
        "scatter ddr@0x40 FP32 [5,3] at llb@0x200 INT32 [4] add= llb@0x0 FP32 [4,3]  ; 'put'"
    )
    totals = outgoing(SCATTER).totals
    assert (totals.dma_bytes, totals.mte_bytes) == (UPDATES.size_bytes, 0)
