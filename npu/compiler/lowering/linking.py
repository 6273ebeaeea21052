"""Links a graph's custom kernels, and the programs for the subgraphs between, into one program.

Tensors pass from one to the next in DDR. So a model with custom kernels is launched, timed,
profiled and debugged as any other is.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

from npu.compiler.custom.expansion import expand
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import fixed
from npu.compiler.partition.custom_kernels import Call, cut_at_kernels, weight_tile
from npu.compiler.partition.subgraphs import Subgraph
from npu.hardware.spec import CardSpec
from npu.isa.instructions import Instruction
from npu.isa.memory import aligned
from npu.isa.program import Literal, Phase, Program
from npu.isa.schedule import Group, StoredTensor
from npu.isa.tile import Space, Tile


def link(
    graph: Graph,
    half: bool,
    spec: CardSpec,
    weights_bytes: int,
    lower: Callable[[Graph], Program],
    check_fits: Callable[[int], None],
) -> Program:
    """`lower` takes a graph without custom kernels. `check_fits` is given the DDR needed."""
    stages = cut_at_kernels(graph)
    tiles, tensors_bytes = _place(graph, stages, half)
    programs = {n: lower(x.graph) for n, x in enumerate(stages) if isinstance(x, Subgraph)}
    literals: list[Literal] = []
    literal_addresses: dict[int, list[int]] = {number: [] for number in programs}
    for number, program in programs.items():
        for each in program.literals:
            literals.append(Literal(tensors_bytes, each.data))
            literal_addresses[number].append(tensors_bytes)
            tensors_bytes += aligned(len(each.data))
    scratch_bytes = max((x.ddr_bytes - _host_bytes(x) for x in programs.values()), default=0)
    check_fits(ddr_bytes := tensors_bytes + max(scratch_bytes, 0))
    inputs = tuple(tiles[node] for node in graph.inputs)
    outputs = tuple(tiles[node] for node in graph.outputs.values())
    frame = Program(spec, (), inputs, outputs, tuple(literals), ddr_bytes, weights_bytes)

    phases: list[Phase] = []
    groups: list[Group] = []
    writers: dict[Node, int] = {}
    for number, stage in enumerate(stages):
        first, ends = len(groups), (*stage.inputs, *stage.outputs)
        sources = tuple(sorted({writers[node] for node in stage.inputs if node in writers}))
        if isinstance(stage, Call):
            arguments = [weight_tile(x) or tiles[x] for x in ends]
            own = expand(stage.kernel, stage.outputs[0].origin, stage.sizes, arguments, frame)
            stored = (StoredTensor(x.origin, Space.DDR, tiles[x].size_bytes) for x in stage.outputs)
            groups.append(Group(tuple(stored), sources=sources))
        else:
            program = programs[number]
            places = [*(tiles[x].address for x in ends), *literal_addresses[number], tensors_bytes]
            own = _moved(program, places)
            for group in program.groups or [Group(())]:
                earlier = tuple(first + each for each in group.sources)
                groups.append(replace(group, sources=earlier or sources))
        phases += [replace(phase, group=first + phase.group) for phase in own]
        origins = {x.origin: n for n in range(first, len(groups)) for x in groups[n].tensors}
        writers.update({x: origins.get(x.origin, len(groups) - 1) for x in stage.outputs})
    return replace(frame, phases=tuple(phases), groups=tuple(groups))


def _place(
    graph: Graph, stages: Sequence[Subgraph | Call], half: bool
) -> tuple[dict[Node, Tile], int]:
    """First-fit allocation in DDR, by liveness, of the tensors that pass between stages."""
    last_use = {x: n for n, stage in enumerate(stages) for x in (*stage.outputs, *stage.inputs)}
    last_use.update(dict.fromkeys((*graph.inputs, *graph.outputs.values()), len(stages)))
    tiles: dict[Node, Tile] = {}
    live: list[tuple[int, int, int]] = []
    top = 0
    for time, nodes in enumerate([graph.inputs, *(stage.outputs for stage in stages)], start=-1):
        live = [each for each in live if each[2] >= time]
        for node in nodes:
            tile, address = Tile.dense(Space.DDR, 0, node.stored_type(half), fixed(node.shape)), 0
            size_bytes = aligned(tile.size_bytes)
            for start, end, _ in sorted(live):
                if address + size_bytes <= start:
                    break
                address = max(address, end)
            live.append((address, address + size_bytes, last_use[node]))
            tiles[node], top = tile.at(Space.DDR, address), max(top, address + size_bytes)
    return tiles, top


def _host_bytes(program: Program) -> int:
    """Where its inputs, outputs and literals end, and its own tensors begin."""
    ends = [tile.address + tile.size_bytes for tile in program.inputs + program.outputs]
    return aligned(max(ends + [address + len(data) for address, data in program.literals]))


def _moved(program: Program, places: Sequence[int]) -> list[Phase]:
    """Relocation: its phases, with each input, output and literal, then all else, at `places`."""
    starts = [each.address for each in program.inputs + program.outputs]
    starts += [*(each.address for each in program.literals), _host_bytes(program)]
    moves = dict(zip(starts, places, strict=True))
    starts = sorted(moves)

    def moved_tile(tile: Tile) -> Tile:
        start = starts[bisect_right(starts, tile.address) - 1]
        return tile.at(Space.DDR, tile.address - start + moves[start])

    @cache
    def moved(instruction: Instruction) -> Instruction:
        values = {each.name: getattr(instruction, each.name) for each in fields(instruction)}
        in_ddr = {k: v for k, v in values.items() if isinstance(v, Tile) and v.space is Space.DDR}
        changes: dict[str, Any] = {name: moved_tile(tile) for name, tile in in_ddr.items()}
        return replace(instruction, **changes)

    return [
        replace(x, dma_in=tuple(map(moved, x.dma_in)), dma_out=tuple(map(moved, x.dma_out)))
        for x in program.phases
    ]
