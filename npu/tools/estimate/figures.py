"""The figures of an estimate, for one set of input shapes on one kind of card."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from npu.compiler import dims
from npu.compiler.compiled import CompiledModel
from npu.emulator.timing.pmu import is_extrapolated
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.totals import busy_cycles, link_bytes
from npu.errors import InputError, quoted
from npu.hardware.spec import CardSpec
from npu.isa.program import Program
from npu.isa.tile import Shape, Space, Tile
from npu.runtime.programs import collector_paused
from npu.runtime.signature import Signature

_ON_CHIP = (Space.LLB, Space.L1, Space.IM)


@dataclass(frozen=True)
class Estimate:
    """The fields are the keys of `--json`. A program with no work has no throughput or bound."""

    card: str
    precision: str
    level: int
    shapes: dict[str, Shape]
    items: int
    latency_ms: float
    throughput_per_s: float | None
    extrapolated: bool
    bound_by: str | None
    cycles: int
    busy_cycles: dict[str, int]
    memory_bytes: dict[str, int]
    link_bytes: dict[str, int]


@collector_paused()
def estimate(compiled: CompiledModel, shapes: Mapping[str, Shape], spec: CardSpec) -> Estimate:
    """The model must be static."""
    signature = Signature(compiled.graph)
    known = {*shapes, *signature.fixed_shapes()}
    free = [each for each in signature.inputs if each.name not in known]
    if free and len(known) + len(free) == len(signature.inputs):  # No name is misspelt.
        listed = ", ".join(f"{quoted(each.name)} is {each}" for each in free)
        raise InputError(f"an estimate is for fixed shapes, but {listed}: give --shape NAME=8x128")
    program = compiled.lower(dict(signature.check_shapes(shapes)), spec)
    timeline = simulate(program)
    busy = busy_cycles(timeline.events, spec)
    seconds = timeline.cycles / (spec.frequency_mhz * 1e6)
    items = next((tile.shape[0] for tile in program.inputs if tile.shape), 1)
    inputs = zip(signature.inputs, program.inputs, strict=True)
    return Estimate(
        card=spec.product,
        precision=compiled.precision,
        level=compiled.level,
        shapes={info.name: tile.shape for info, tile in inputs},
        items=items,
        latency_ms=1000 * seconds,
        throughput_per_s=spec.clusters * items / seconds if seconds else None,
        extrapolated=is_extrapolated(program, compiled.precision == "fp32"),
        bound_by=max(busy, key=busy.__getitem__).value if seconds else None,
        cycles=round(timeline.cycles),
        busy_cycles={engine.value: round(cycles) for engine, cycles in busy.items()},
        memory_bytes=_memory_bytes(program),
        link_bytes=link_bytes(timeline.events),
    )


def at_batch(compiled: CompiledModel, shapes: Mapping[str, Shape], batch: int) -> dict[str, Shape]:
    """The shapes with `batch` items. An input whose other lengths are fixed needs no shape."""
    inputs = list(zip(Signature(compiled.graph).inputs, compiled.graph.inputs, strict=True))
    symbol = next((dims.symbol_name(node.shape[0]) for _, node in inputs if node.shape), None)
    if symbol is None:
        raise InputError(
            "--batch: the length of the first axis of the model's first input is fixed; "
            "export the model with a free batch axis"
        )
    batched = dict(shapes)
    for info, node in inputs:
        given = shapes.get(info.name, node.shape)
        if len(given) != node.rank:
            continue  # `Signature` says what is wrong with it.
        pairs = zip(node.shape, given, strict=True)
        shape = [batch if dims.symbol_name(dim) == symbol else size for dim, size in pairs]
        if len(known := tuple(size for size in shape if isinstance(size, int))) == node.rank:
            batched[info.name] = known
    return batched


def _memory_bytes(program: Program) -> dict[str, int]:
    """On the chip, the bytes that are written at some time. For L1 and IM, by any NPC."""
    written = {instruction.target for instruction in program.instructions()}
    return {
        "ddr": program.weights_bytes + program.ddr_bytes,
        **{s.value: _covered_bytes(tile for tile in written if tile.space is s) for s in _ON_CHIP},
    }


def _covered_bytes(tiles: Iterable[Tile]) -> int:
    covered = reached = 0
    for start, end in sorted({tile.extent for tile in tiles}):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered
