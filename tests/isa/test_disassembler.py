import numpy as np

from npu.isa.disassembler import disassemble
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Gather, Matmul, Scalar, Step, Vector
from npu.isa.program import Phase
from tests.support.programs import on_npcs, program, tile


def test_a_listing_shows_every_kind_of_instruction():
    steps = (Step("mul", DType.FP32, (0, 1)), Step("add", DType.FP32, (2,), reduces=True))
    sums, half = tile("im", 0, 1, 2, 32), (Scalar.of(np.float32(0.5)),)
    gather = Gather(
        tile("weights", 0, 9, 2), tile("ddr", 0, 2, dtype=DType.INT64), tile("llb", 0, 2, 2)
    )
    work = [
        Copy(tile("llb", 0, 2, 2).transposed((1, 0)), tile("l1", 0, 2, 2), "two\nlines"),
        Matmul(tile("l1", 0, 2, 2), tile("l1", 64, 1, 1, 2, 32), sums, True),
        Vector(sums.shape, (sums,), half, steps, (2,), tile("l1", 0, 1, 2, 1, dtype=DType.FP16)),
    ]
    assert list(disassemble(program(Phase(dma_in=(gather,)), on_npcs([], work)))) == [
        "phase 0",
        "  dma.in",
        "    gather llb@0x0 FP32 [2,2] = weights@0x0 FP32 [9,2] at ddr@0x0 INT64 [2]",
        "phase 1",
        "  npc1",
        "    copy   l1@0x0 FP32 [2,2] = llb@0x0 FP32 [2,2] by (1,2)  ; 'two\\nlines'",
        "    matmul im@0x0 FP32 [1,2,32] += l1@0x0 FP32 [2,2] x l1@0x40 FP32 [1,1,2,32]",
        "    vector l1@0x0 FP16 [1,2,1] = "
        "{v0: im@0x0 FP32 [1,2,32], v1: FP32 0.5, v2: mul(v0, v1), v3: reduce_add[2](v2)}",
    ]
