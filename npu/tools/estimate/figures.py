"""The figures of an estimate, for one set of input shapes on one kind of card."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.named_axes import all_shapes, fixed_shapes, means_unknown
from npu.compiler.ir.primitives import Contract
from npu.compiler.multicluster.plan import UNSPLIT, SplitPlan
from npu.emulator.timing.pmu import is_extrapolated
from npu.emulator.timing.timeline import Event
from npu.emulator.timing.totals import LINKS, busy_cycles, link_bytes
from npu.errors import InputError, quoted
from npu.hardware.spec import CardSpec
from npu.isa.costs import Engine
from npu.isa.tile import Shape, Space, Tile
from npu.runtime.programs.executables import gc_paused
from npu.runtime.programs.signature import Signature
from npu.tools.estimate.runs import ClusterWork, Launch, time_run

_ON_CHIP = (Space.LLB, Space.L1, Space.IM)
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class OnCluster:
    """One cluster's part in a run. Its `cycles` include those of the copies that it is sent."""

    cycles: int
    ddr_bytes: int
    peer_bytes: int
    peer_cycles: int


@dataclass(frozen=True)
class Estimate:
    """The fields are the keys of `--json`. A program with no work has no throughput or bound."""

    card: str
    precision: str
    level: int
    shapes: dict[str, Shape]
    items: int
    split: str | None
    cards: int
    clusters: list[OnCluster]
    latency_ms: float
    throughput_per_s: float | None
    extrapolated: bool
    narrow_weights: list[str]  # The types of codes that the MME widens, as the real card's cannot.
    bound_by: str | None
    cycles: int
    busy_cycles: dict[str, int]
    memory_bytes: dict[str, int]
    link_bytes: dict[str, int]


@gc_paused()
def estimate(
    compiled: CompiledModel, shapes: Mapping[str, Shape], spec: CardSpec, plan: SplitPlan = UNSPLIT
) -> Estimate:
    signature = Signature(compiled.graph)
    known = {*shapes, *signature.fixed_shapes()}
    free = [each for each in signature.inputs if each.name not in known]
    if free and len(known) + len(free) == len(signature.inputs):  # No name is misspelt.
        listed = ", ".join(f"{quoted(each.name)} is {each}" for each in free)
        advice = "give --shape NAME=8x128 or --dim NAME=LENGTH"
        raise InputError(f"an estimate is for fixed shapes, but {listed}: {advice}")
    works = time_run(compiled, plan, signature.check_shapes(shapes), spec)
    launches, times = [x for each in works for x in each.launches], [each.cycles for each in works]
    path = works if plan.parts else [max(works, key=lambda each: each.cycles)]
    cycles, hertz = sum(each.cycles for each in path), spec.frequency_mhz * 1e6
    on_path = [x for each in path for x in each.launches]
    busy = _summed(Engine, on_path, lambda events: busy_cycles(events, spec))
    complete = signature.fixed_shapes() | dict(shapes)
    given = {info.name: complete[info.name] for info in signature.inputs}
    items = next((shape[0] for shape in given.values() if shape), 1)
    cards = math.ceil(max(plan.shares, len(plan.parts)) / spec.clusters)
    clusters = cards * spec.clusters
    # The initiation interval. A pipeline's stage keeps to its own NPC clusters.
    between = max(times) / (clusters // len(times)) if plan.parts else sum(times) / clusters
    memories = list(map(_memory_bytes, works))
    is_fp32 = compiled.precision == "fp32"
    return Estimate(
        card=spec.product,
        precision=compiled.precision,
        level=compiled.level,
        shapes=given,
        items=items,
        split="layers" if plan.parts else "batch" if plan.shares > 1 else None,
        cards=cards,
        clusters=[
            OnCluster(round(x.cycles), x.ddr_bytes, x.peer_bytes, round(x.peer_cycles))
            for x in works
        ],
        latency_ms=1000 * cycles / hertz,
        throughput_per_s=items * hertz / between if cycles else None,
        extrapolated=any(is_extrapolated(x.program.totals, is_fp32) for x in launches),
        narrow_weights=narrow_weights(compiled),
        bound_by=max(busy, key=busy.__getitem__).value if cycles else None,
        cycles=round(cycles),
        busy_cycles={engine.value: count for engine, count in busy.items()},
        memory_bytes={scope: max(each[scope] for each in memories) for scope in memories[0]},
        link_bytes=_summed(LINKS, launches, link_bytes),
    )


def narrow_weights(compiled: CompiledModel) -> list[str]:
    encodings = (x.op.encoding for x in compiled.graph.nodes if isinstance(x.op, Contract))
    return sorted({x.codes.name for x in encodings if x})


def _summed(
    keys: Iterable[_Key],
    launches: Iterable[Launch],
    count: Callable[[Sequence[Event]], Mapping[_Key, float]],
) -> dict[_Key, int]:
    tables = [(count(each.timeline.events), each.times) for each in launches]
    return {key: round(sum(table[key] * times for table, times in tables)) for key in keys}


def at_batch(
    compiled: CompiledModel, shapes: Mapping[str, Shape], lengths: Mapping[str, int], batch: int
) -> dict[str, Shape]:
    """The shapes with `batch` items. An input whose other lengths are known needs no shape."""
    declared = dict(compiled.axes)
    first = next((name for name, axes in declared.items() if axes), None)
    if first is None or isinstance(name := declared[first][0], int):
        raise InputError(
            "--batch: the length of the first axis of the model's first input is fixed; "
            "export the model with a free batch axis"
        )
    if name in lengths:
        raise InputError(f"--batch sets the axis {quoted(name)}; leave out its --dim")
    batched, is_shared = dict(shapes), name is not None and not means_unknown(name)
    for key, axes in declared.items():
        # Like the compiler, take a name that an input repeats for the batch only the first time.
        axis = 0 if key == first else axes.index(name) if is_shared and name in axes else None
        if axis is not None:
            declared[key] = (*axes[:axis], batch, *axes[axis + 1 :])
            if len(given := shapes.get(key, ())) == len(axes):  # Or `Signature` says what is wrong.
                batched[key] = (*given[:axis], batch, *given[axis + 1 :])
    return all_shapes(declared, batched, lengths) if lengths else fixed_shapes(declared) | batched


def _memory_bytes(work: ClusterWork) -> dict[str, int]:
    """On the chip, the bytes that are written at some time. For L1 and IM, by any NPC."""
    written = {x.target for each in work.launches for x in each.program.instructions()}
    return {
        "ddr": work.ddr_bytes,
        **{s.value: _covered_bytes(tile for tile in written if tile.space is s) for s in _ON_CHIP},
    }


def _covered_bytes(tiles: Iterable[Tile]) -> int:
    covered = reached = 0
    for start, end in sorted({tile.extent for tile in tiles}):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered
