"""The modelled time of one run: the launches on each NPC cluster, and the peer copies between."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.parts import Part
from npu.compiler.multicluster.plan import SplitPlan, share_rows, with_rows
from npu.emulator.timing.links import peer_copy_cycles
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.timeline import Timeline
from npu.errors import ModelError
from npu.hardware.spec import CardSpec
from npu.isa.program import Program
from npu.runtime.execution.dry_run import DataDecidesError, launches_of
from npu.runtime.programs.signature import Sizes

# An estimate describes the card alone. A session's programs also weigh what they cost the host.
_HOST_COSTS = None


@dataclass(frozen=True)
class Launch:
    """A program, and how often a run launches it."""

    program: Program
    timeline: Timeline
    times: int


@dataclass(frozen=True)
class ClusterWork:
    """One NPC cluster's part in a run: it receives tensors from others, then launches programs."""

    launches: Sequence[Launch]
    weights_bytes: int
    peer_bytes: int = 0
    peer_cycles: float = 0.0

    @property
    def cycles(self) -> float:
        return self.peer_cycles + sum(x.times * x.timeline.cycles for x in self.launches)

    @property
    def ddr_bytes(self) -> int:
        return self.weights_bytes + max((x.program.ddr_bytes for x in self.launches), default=0)


def time_run(
    compiled: CompiledModel, plan: SplitPlan, sizes: Sizes, spec: CardSpec
) -> list[ClusterWork]:
    """The work of one run, on consecutive NPC clusters from the first of a card."""
    model = plan.applied_to(compiled)

    @cache
    def launch(segment: int, sizes: Sizes, times: int = 1) -> Launch:
        program = model.lower(dict(sizes), spec, segment=segment, host=_HOST_COSTS)
        return Launch(program, simulate(program), times)

    def whole_model(sizes: Sizes) -> ClusterWork:
        try:
            found = launches_of(model, sizes, spec.ddr_bytes)
        except DataDecidesError as error:
            raise ModelError(
                f"{error}, so shapes are not enough for an estimate; run the model on real inputs "
                "with `stc prof record`"
            ) from None
        return ClusterWork([launch(*key, n) for key, n in found.items()], len(model.weights))

    if plan.parts:
        launches = [launch(number, sizes) for number in range(len(plan.parts))]
        return list(_with_copies(launches, plan.parts, spec))
    if plan.shares > 1:
        return [whole_model(with_rows(sizes, len(x))) for x in share_rows(sizes, plan.shares)]
    return [whole_model(sizes)]


def _with_copies(
    launches: Sequence[Launch], parts: Sequence[Part], spec: CardSpec
) -> Iterator[ClusterWork]:
    cards = {x: n // spec.clusters for n, part in enumerate(parts) for x in part.passes_on}
    for number, (launch, part) in enumerate(zip(launches, parts, strict=True)):
        copies = [
            (math.prod(tile.shape) * tile.dtype.size_bytes, cards[x] == number // spec.clusters)
            for x, tile in zip(part.takes, launch.program.inputs, strict=True)
            if x in cards
        ]
        cycles = sum(peer_copy_cycles(size, spec, spec, same_card) for size, same_card in copies)
        held_bytes = launch.program.weights_bytes - launch.program.foreign_bytes
        yield ClusterWork([launch], held_bytes, sum(size for size, _ in copies), cycles)
