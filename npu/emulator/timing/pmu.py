"""What the card's PMU would count in one launch of a program. It is quick, as it has no events."""

from typing import NamedTuple

from npu.emulator.timing.simulation import time_phase
from npu.isa.costs import Engine
from npu.isa.program import Program, Totals

_LEAST_NATIVE_SHARE = 0.95


class Cycles(NamedTuple):
    """`busy` is as `totals.busy_cycles` gives it."""

    total: float
    busy: dict[Engine, float]


def count_cycles(program: Program) -> Cycles:
    total, busy = 0.0, dict.fromkeys(Engine, 0.0)
    npc_share = 1 / program.spec.npcs_per_cluster
    for phase in program.phases:
        timed = time_phase(phase, program.spec)
        total += timed.cycles
        shares = [(timed.dma_in, 1.0), (timed.dma_out, 1.0)]
        for spans in timed.npcs:
            earlier = shares.pop()[1] if spans is shares[-1][0] else 0
            shares.append((spans, earlier + npc_share))
        for spans, share in shares:
            for engine, start, end in spans:
                busy[engine] += (end - start) * share
    return Cycles(total, busy)


def is_extrapolated(work: Totals, in_fp32: bool) -> bool:
    """The vendor gives rates for FP16 and INT8 alone. `in_fp32` is whether activations are.

    An FP16 model multiplies its inputs in FP32, which is too little work to count.
    """
    return in_fp32 or work.fp16_macs + work.int8_macs < _LEAST_NATIVE_SHARE * work.macs
