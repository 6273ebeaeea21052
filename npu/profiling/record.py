"""The record of a profile, and its .stcp file: JSON in gzip, whose checksum covers it."""

import gzip
import zlib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from npu.emulator.timing.totals import NPC_ENGINES
from npu.errors import InputError
from npu.files import output_file
from npu.isa.costs import Engine
from npu.isa.schedule import Group

_FORMAT, _VERSION = "stream-npu profile", 1
_MAX_JSON_BYTES = 1 << 28

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Amount = Annotated[float, Meta(ge=0, lt=1e30)]
Rate = Annotated[float, Meta(gt=1e-6, lt=1e30)]


class Usage(Struct):
    """The work of a run, or of a part of it. An NPC's engine is the mean over the NPCs.

    `overlapped_cycles` are those of an engine's busy cycles in which another was busy too.
    `host_kernel_ns` is summed over the host's threads.
    """

    cycles: Amount = 0
    busy_cycles: dict[Engine, Amount] = field(default_factory=dict)
    overlapped_cycles: dict[Engine, Amount] = field(default_factory=dict)
    link_bytes: dict[str, Count] = field(default_factory=dict)
    macs: Count = 0
    host_kernel_ns: Count = 0

    def add(self, other: "Usage", times: int = 1) -> None:
        self.cycles += other.cycles * times
        self.macs += other.macs * times
        self.host_kernel_ns += other.host_kernel_ns * times
        for engine in Engine:
            for own, more in (
                (self.busy_cycles, other.busy_cycles),
                (self.overlapped_cycles, other.overlapped_cycles),
            ):
                own[engine] = own.get(engine, 0) + more.get(engine, 0) * times
        for link, size_bytes in other.link_bytes.items():
            self.link_bytes[link] = self.link_bytes.get(link, 0) + size_bytes * times


class Card(Struct):
    """One cluster of the card that was modelled."""

    product: str
    npcs: Annotated[int, Meta(gt=0, le=1024)]
    frequency_mhz: Rate
    macs_per_cycle: Rate
    ddr_bytes_per_cycle: Rate
    llb_bytes: Count
    l1_bytes: Count


class Input(Struct):
    name: str
    shape: list[Count]
    made_up: bool


class ProgramUsage(Struct):
    """A program that ran. `sizes` has the value of each symbol that it was made for."""

    segment: Count
    sizes: dict[str, int]
    runs: Count
    usage: Usage


class GroupUsage(Struct):
    program: Count
    number: Count
    schedule: Group
    usage: Usage


class NodeUsage(Struct):
    """`operator` is empty if `name` is no node, or if the model's file did not record it.

    `runs` is how often a loop repeated it, or 0 in the profile of an earlier release.
    """

    name: str
    usage: Usage
    operator: str = ""
    runs: Count = 0


class Span(Struct, array_like=True, gc=False):
    """An instruction, in cycles. `npc` is None for a sysDMA, and `text` is one of the `texts`."""

    npc: Count | None
    engine: Engine
    start: Count
    end: Count
    node: Count
    text: Count


class PhaseSpan(Struct, array_like=True, gc=False):
    """A phase, in cycles, and the bytes that tensors hold during it."""

    start: Count
    end: Count
    group: Count
    ddr_bytes: Count
    llb_bytes: Count
    l1_bytes: Count


class HostSpan(Struct, array_like=True, gc=False):
    thread: Count
    start_ns: Count
    end_ns: Count
    node: Count
    group: Count


class Record(Struct):
    """Nodes and groups are referred to by their indices in these lists.

    `usage` and `nodes` cover the whole run. To bound the size, `programs` and `groups` may list
    only the first of `program_count`, and the spans may end before the run does.
    """

    model: str
    precision: str
    level: Count
    inputs: list[Input]
    card: Card
    extrapolated: bool
    int8: bool
    host_ns: Count
    host_threads: Count
    program_count: Count
    usage: Usage = field(default_factory=Usage)
    programs: list[ProgramUsage] = field(default_factory=list)
    groups: list[GroupUsage] = field(default_factory=list)
    nodes: list[NodeUsage] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    phases: list[PhaseSpan] = field(default_factory=list)
    host_spans: list[HostSpan] = field(default_factory=list)
    is_cut: bool = False


class _File(Struct):
    format: str
    version: int
    profile: msgspec.Raw


def write_record(path: Path, record: Record) -> None:
    data = msgspec.json.encode(_File(_FORMAT, _VERSION, msgspec.Raw(msgspec.json.encode(record))))
    with output_file(path) as file:
        file.write(gzip.compress(data, compresslevel=3, mtime=0))


def read_record(path: Path) -> Record:
    damaged = f"{path} is not a profile, or it is damaged; make one with `stc prof record`"
    try:
        with gzip.open(path) as stream:
            file = msgspec.json.decode(stream.read(_MAX_JSON_BYTES), type=_File)
        if file.format != _FORMAT:
            raise InputError(damaged)
        if file.version != _VERSION:
            raise InputError(
                f"{path} has profile format {file.version}, and this release reads {_VERSION}; "
                "record it again"
            )
        record = msgspec.json.decode(file.profile, type=Record)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError):
        raise InputError(damaged) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not _is_consistent(record):
        raise InputError(damaged)
    return record


def _is_consistent(record: Record) -> bool:
    nodes, groups, texts = len(record.nodes), len(record.groups), len(record.texts)
    return (
        all(each.program < len(record.programs) for each in record.groups)
        and all(x.start <= x.end and x.group < groups for x in record.phases)
        and all(x.start <= x.end and x.node < nodes and x.text < texts for x in record.spans)
        and all((x.npc or 0) < record.card.npcs for x in record.spans)
        and all((x.npc is not None) == (x.engine in NPC_ENGINES) for x in record.spans)
        and all(
            x.start_ns <= x.end_ns and x.node < nodes and x.group < groups
            for x in record.host_spans
        )
    )
