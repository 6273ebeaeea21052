"""Builds a record from a recorded run: sums the launches, and joins them on one timeline."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from npu.compiler.compiled import CompiledModel
from npu.emulator.jit.table import number_in
from npu.hardware.spec import CardSpec, format_size
from npu.isa.costs import moved_bytes
from npu.isa.instructions import Copy, Instruction, Matmul, Vector
from npu.isa.origins import node_of, source_of
from npu.isa.tile import Space
from npu.profiling.record import (
    Card,
    GroupUsage,
    HostSpan,
    Input,
    NodeUsage,
    PhaseSpan,
    ProgramUsage,
    Record,
    Span,
    Usage,
)
from npu.profiling.recording import recorder
from npu.profiling.recording.recorder import RecordedRun
from npu.runtime.programs.executables import Variant

MAX_PROGRAMS = 100


def assemble(
    name: str, compiled: CompiledModel, inputs: Sequence[Input], spec: CardSpec, run: RecordedRun
) -> Record:
    tallies = run.tallies.values()
    record = Record(
        model=name,
        precision=compiled.precision,
        level=compiled.level,
        inputs=list(inputs),
        card=_card(next((variant.spec for variant in run.tallies), spec)),
        extrapolated=any(each.extrapolated for each in tallies),
        int8=any(each.int8 for each in tallies),
        host_ns=run.host_ns,
        host_threads=len(run.threads),
        program_count=len(tallies),
    )
    nodes, first_groups = _add_sums(record, run, compiled.node_operators)
    _add_spans(record, run, nodes, first_groups)
    return record


def _card(spec: CardSpec) -> Card:
    return Card(
        product=spec.product,
        npcs=spec.npcs_per_cluster,
        frequency_mhz=spec.frequency_mhz,
        macs_per_cycle=spec.mme_macs_per_cycle * spec.npcs_per_cluster,
        ddr_bytes_per_cycle=spec.ddr_bytes_per_cycle,
        llb_bytes=spec.llb_bytes,
        l1_bytes=spec.l1_data_bytes,
    )


def _add_sums(
    record: Record, run: RecordedRun, operators: Mapping[str, str]
) -> tuple[dict[str, int], dict[Variant, int]]:
    """Returns each node's index in the record, and that of each listed program's first group."""
    nodes: dict[str, Usage] = {}
    first_groups = {}
    launches: defaultdict[str, Counter[int]] = defaultdict(Counter)  # By node, then by segment.
    for variant, tally in run.tallies.items():
        for (name, usage), host_ns in zip(tally.modelled.nodes.items(), tally.node_ns, strict=True):
            nodes.setdefault(name, Usage()).add(_repeated(usage, tally.launches, host_ns))
            launches[name][variant.segment] += tally.launches
        whole, groups = Usage(), []
        for number, (schedule, once) in enumerate(tally.modelled.groups):
            usage = _repeated(once, tally.launches, tally.group_ns[number])
            groups.append(GroupUsage(len(record.programs), number, schedule, usage))
            whole.add(usage)
        record.usage.add(whole)
        if len(record.programs) < MAX_PROGRAMS:
            first_groups[variant] = len(record.groups)
            record.groups += groups
            sizes = dict(variant.sizes)
            record.programs.append(ProgramUsage(variant.segment, sizes, tally.launches, whole))
    record.nodes = [
        NodeUsage(name, usage, operators.get(name, ""), max(launches[name].values()))
        for name, usage in nodes.items()
    ]
    return {name: number for number, name in enumerate(nodes)}, first_groups


def _repeated(once: Usage, times: int, host_ns: float) -> Usage:
    usage = Usage(host_kernel_ns=int(host_ns))
    usage.add(once, times)
    return usage


def _add_spans(
    record: Record, run: RecordedRun, nodes: dict[str, int], first_groups: dict[Variant, int]
) -> None:
    texts: dict[str, int] = {}
    threads: dict[int, int] = {}
    now = 0.0
    for executor, stamps in run.launches:
        if (first := first_groups.get(executor.variant)) is None:
            break
        events, room = executor.timeline.events, recorder.MAX_SPANS - len(record.spans)
        phases = events[room].phase if room < len(events) else len(executor.program.phases)
        for phase, npc, engine, start, end, instruction in events:
            if phase < phases:
                node = nodes[node_of(instruction.origin)]
                text = number_in(texts, _describe(instruction) + _line_of(instruction))
                times = round(now + start), round(now + end)
                record.spans.append(Span(npc, engine, *times, node, text))
        for call, (start, end, thread) in zip(executor.calls, stamps.T.tolist(), strict=True):
            if call.phase < phases:
                group = first + executor.program.phases[call.phase].group
                owners = nodes[node_of(call.origin)], group
                record.host_spans.append(HostSpan(number_in(threads, thread), start, end, *owners))
        start, phase_ends = now, executor.timeline.phase_ends
        for each, end in zip(executor.program.phases, phase_ends[:phases], strict=False):
            held, times = each.occupancy, (round(start), round(now + end))
            sizes = held.ddr_bytes, held.llb_bytes, held.l1_bytes
            record.phases.append(PhaseSpan(*times, first + each.group, *sizes))
            start = now + end
        now = start
        if phases < len(executor.program.phases):
            break
    record.texts = list(texts)
    record.is_cut = len(record.spans) < sum(x.launches * x.spans for x in run.tallies.values())


def _line_of(instruction: Instruction) -> str:
    """A custom kernel's source line. The folders are left out, since profiles get shared."""
    source = source_of(instruction.origin)
    return f", at {PurePath(source.path).name}:{source.line}" if source else ""


def _describe(instruction: Instruction) -> str:
    if isinstance(instruction, Matmul):
        batch, rows, columns = instruction.target.shape
        depth, each = instruction.depth, f"{batch} of " if batch > 1 else ""
        types = instruction.left.dtype.name
        types += f" by {instruction.encoding.codes.name}" if instruction.encoding else ""
        return f"matmul {each}{rows}x{depth} by {depth}x{columns}, {types}"
    if isinstance(instruction, Vector):
        functions = " ".join(dict.fromkeys(step.function for step in instruction.steps))
        return f"vector {'x'.join(map(str, instruction.shape)) or 1}: {functions or 'move'}"
    broadcast = isinstance(instruction, Copy) and instruction.broadcast
    verb = "broadcast" if broadcast else type(instruction).__name__.lower()
    source, target = instruction.reads[0].space, instruction.target.space
    where = "of weights from DDR" if source is Space.WEIGHTS else f"from {source.name}"
    return f"{verb} {format_size(moved_bytes(instruction))} {where} to {target.name}"
