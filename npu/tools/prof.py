"""`stc prof`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import npu
from npu.hardware.spec import format_size
from npu.progress import working_on
from npu.tools.options import (
    CardPrecision,
    Inputs,
    KeepFp32,
    Kernels,
    Lengths,
    Level,
    Model,
    Shapes,
    Threads,
    check_output,
    parse_lengths,
    parse_shapes,
)

if TYPE_CHECKING:
    from npu.profiling.record import Record

prof = typer.Typer(
    help="Profile a model: modelled cycles on the card, beside measured time on the host.",
    no_args_is_help=True,
)

_PROFILE = Path("profile.stcp")
ProfileFile = Annotated[Path, typer.Argument(metavar="PROFILE", help="What `record` wrote.")]
Written = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Give every figure as JSON.")]


class By(StrEnum):
    GROUP = "group"
    NODE = "node"


class Clock(StrEnum):
    CARD = "card"
    HOST = "host"


@prof.command()
def record(
    model: Model,
    inputs: Inputs = None,
    shape: Shapes = None,
    dim: Lengths = None,
    output: Written = _PROFILE,
    precision: CardPrecision = None,
    level: Level = None,
    keep_fp32: KeepFp32 = None,
    kernels: Kernels = None,
    threads: Threads = None,
    runs: Annotated[int, typer.Option(help="Timed runs, of which the median is kept.")] = 3,
) -> None:
    """Run a model and save its profile. Inputs that are not given are made up."""
    from npu.compiler.compiled import CompiledModel
    from npu.compiler.names import input_names
    from npu.runtime.loading.models import read_model
    from npu.runtime.programs.signature import Signature
    from npu.runtime.user_files.tensor_files import read_inputs

    check_output(output, ".stcp")
    shapes, lengths, feeds = parse_shapes(shape), parse_lengths(dim), {}
    if inputs:
        parsed = read_model(model)
        if isinstance(parsed, CompiledModel):
            feeds = read_inputs(inputs, [info.name for info in Signature(parsed.graph).inputs])
        else:
            feeds = read_inputs(inputs, input_names(parsed))
        del parsed  # It may take gigabytes, and is read again by name.
    with working_on("Profiling"):
        profile = npu.profile(
            model,
            feeds,
            shapes,
            dims=lengths,
            precision=precision,
            level=level,
            keep_fp32=keep_fp32,
            kernels=kernels,
            threads=threads,
            runs=runs,
        )
    profile.save(output)
    _say_written(output)


@prof.command()
def summary(profile: ProfileFile = _PROFILE, as_json: AsJson = False) -> None:
    """Show the whole run: each engine's cycles, their overlap, each link's bytes, host time."""
    from npu.profiling.views import figures, tables

    found = _read(profile)
    if as_json:
        print(json.dumps(figures.summary(found), indent=2))
    else:
        print(*tables.summary_lines(found), sep="\n")


@prof.command()
def detail(
    profile: ProfileFile = _PROFILE,
    by: Annotated[By, typer.Option(help="What a row is.")] = By.GROUP,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the N with the most cycles.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the same for each group or ONNX node."""
    from npu.profiling.views import figures, tables

    found = _read(profile)
    if as_json:
        rows = figures.detail(found, by)
        if top:
            rows = sorted(rows, key=lambda row: -row["modelled"]["cycles"])[:top]
        print(json.dumps(rows, indent=2))
    else:
        print(*tables.detail_lines(found, by, top), sep="\n")


@prof.command()
def dump(
    profile: ProfileFile = _PROFILE,
    output: Written = Path("trace.json"),
    clock: Annotated[
        Clock, typer.Option(help="The card's, which is modelled, or the host's, which is measured.")
    ] = Clock.CARD,
) -> None:
    """Write a Chrome trace, which Perfetto opens."""
    from npu.profiling.profile import Profile

    check_output(output, ".json")
    found = _read(profile)
    Profile(found).dump(output, clock)
    _say_written(output)
    if found.is_cut:
        print("The run is too long for a trace, so this has only its start.", file=sys.stderr)


@prof.command()
def report(profile: ProfileFile = _PROFILE, output: Written = Path("report.html")) -> None:
    """Write one HTML file with the timeline, the roofline, the memories and the groups."""
    from npu.profiling.profile import Profile

    check_output(output, ".html")
    Profile(_read(profile)).report(output)
    _say_written(output)


def _read(path: Path) -> "Record":
    from npu.profiling.record import read_record

    return read_record(path)


def _say_written(path: Path) -> None:
    print(f"wrote {path}: {format_size(path.stat().st_size)}")
