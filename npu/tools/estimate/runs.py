"""The modelled time of one run: a launch on each NPC cluster, and the peer copies between."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.parts import Part
from npu.compiler.multicluster.plan import SplitPlan, share_rows, with_rows
from npu.emulator.timing.links import peer_copy_cycles
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.timeline import Timeline
from npu.hardware.spec import CardSpec
from npu.isa.program import Program
from npu.runtime.programs.signature import Sizes

# An estimate describes the card alone. A session's programs also weigh what they cost the host.
_HOST_COSTS = None


@dataclass(frozen=True)
class ClusterLaunch:
    """One NPC cluster's part in a run: it receives tensors from others, then launches a program."""

    program: Program
    timeline: Timeline
    peer_bytes: int = 0
    peer_cycles: float = 0.0

    @property
    def cycles(self) -> float:
        return self.peer_cycles + self.timeline.cycles

    @property
    def ddr_bytes(self) -> int:
        return self.program.weights_bytes - self.program.foreign_bytes + self.program.ddr_bytes


def time_run(
    compiled: CompiledModel, plan: SplitPlan, sizes: Sizes, spec: CardSpec
) -> list[ClusterLaunch]:
    """The launches of one run, on consecutive NPC clusters from the first of a card."""
    model = plan.applied_to(compiled)

    @cache
    def launch(sizes: Sizes, segment: int = 0) -> ClusterLaunch:
        program = model.lower(dict(sizes), spec, segment=segment, host=_HOST_COSTS)
        return ClusterLaunch(program, simulate(program))

    if plan.parts:
        launches = [launch(sizes, number) for number in range(len(plan.parts))]
        return list(_with_copies(launches, plan.parts, spec))
    if plan.shares > 1:
        return [launch(with_rows(sizes, len(rows))) for rows in share_rows(sizes, plan.shares)]
    return [launch(sizes)]


def _with_copies(
    launches: Sequence[ClusterLaunch], parts: Sequence[Part], spec: CardSpec
) -> Iterator[ClusterLaunch]:
    cards = {x: n // spec.clusters for n, part in enumerate(parts) for x in part.passes_on}
    for number, (launch, part) in enumerate(zip(launches, parts, strict=True)):
        copies = [
            (math.prod(tile.shape) * tile.dtype.size_bytes, cards[x] == number // spec.clusters)
            for x, tile in zip(part.takes, launch.program.inputs, strict=True)
            if x in cards
        ]
        cycles = sum(peer_copy_cycles(size, spec, spec, same_card) for size, same_card in copies)
        yield replace(launch, peer_bytes=sum(size for size, _ in copies), peer_cycles=cycles)
