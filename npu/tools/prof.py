"""`stc prof`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import npu
from npu.progress import working_on
from npu.tools import options

prof = typer.Typer(
    help="Profile a model: modelled cycles on the card, beside measured time on the host.",
    no_args_is_help=True,
)

_PROFILE = Path("profile.stcp")
ProfileFile = Annotated[Path, typer.Argument(metavar="PROFILE", help="What `record` wrote.")]
Written = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Give every figure as JSON.")]


@prof.command()
def record(
    model: options.Model,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    dim: options.Lengths = None,
    output: Written = _PROFILE,
    precision: options.CardPrecision = None,
    level: options.Level = None,
    keep_fp32: options.KeepFp32 = None,
    kernels: options.Kernels = None,
    weights: options.Weights = None,
    step: Annotated[
        Literal["decode", "prefill"] | None,
        typer.Option(help="Which step of a language model. By default decode.", show_default=False),
    ] = None,
    prompt_tokens: options.PromptTokens = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Sequences in a language model's step.")
    ] = None,
    threads: options.Threads = None,
    runs: Annotated[int, typer.Option(help="Timed runs, of which the median is kept.")] = 3,
) -> None:
    """Run a model and save its profile. Inputs that are not given are made up."""
    options.check_output(output, ".stcp", Path(model), keep_fp32)
    shapes, lengths = options.parse_shapes(shape), options.parse_lengths(dim)
    feeds = _read_feeds(model, inputs) if inputs else {}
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
            weights=weights,
            step=step,
            prompt_tokens=prompt_tokens,
            batch=batch,
            threads=threads,
            runs=runs,
        )
    profile.save(output)
    options.say_written(output)


@prof.command()
def summary(profile: ProfileFile = _PROFILE, as_json: AsJson = False) -> None:
    """Show the whole run: each engine's cycles, their overlap, each link's bytes, host time."""
    from npu.profiling.record import read_record
    from npu.profiling.views import figures, tables

    found = read_record(profile)
    if as_json:
        print(json.dumps(figures.summary(found), indent=2))
    else:
        print(*tables.summary_lines(found), sep="\n")


@prof.command()
def detail(
    profile: ProfileFile = _PROFILE,
    by: Annotated[
        Literal["group", "node", "operator"], typer.Option(help="What a row is.")
    ] = "group",
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the N with the most cycles.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the same for each group, ONNX node or kind of operator."""
    from npu.profiling.record import read_record
    from npu.profiling.views import figures, tables

    found = read_record(profile)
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
        Literal["card", "host"],
        typer.Option(help="The card's, which is modelled, or the host's, which is measured."),
    ] = "card",
) -> None:
    """Write a Chrome trace, which Perfetto opens."""
    from npu.profiling.profile import Profile
    from npu.profiling.record import read_record

    options.check_output(output, ".json", profile)
    found = read_record(profile)
    Profile(found).dump(output, clock)
    options.say_written(output)
    if found.is_cut:
        print("The run is too long for a trace, so this has only its start.", file=sys.stderr)


@prof.command()
def report(profile: ProfileFile = _PROFILE, output: Written = Path("report.html")) -> None:
    """Write one HTML file with the timeline, the roofline, the memories and the groups."""
    from npu.profiling.profile import Profile
    from npu.profiling.record import read_record

    options.check_output(output, ".html", profile)
    Profile(read_record(profile)).report(output)
    options.say_written(output)


def _read_feeds(model: str, arguments: Sequence[str]) -> dict[str, Any]:
    """They are read before the model is compiled, since it is compiled for their shapes."""
    from npu.compiler.compiled import CompiledModel
    from npu.runtime.loading.models import parsed_model
    from npu.runtime.ort.interface import Interface
    from npu.runtime.programs.signature import Signature
    from npu.runtime.user_files.tensor_files import read_typed_inputs

    with parsed_model(model) as parsed:
        if isinstance(parsed, CompiledModel):
            dtypes = {x.name: x.dtype for x in Signature(parsed.graph, parsed.edge).inputs}
        else:
            dtypes = {x.name: x.dtype for x in Interface.declared(parsed.proto, None, ()).inputs}
    return read_typed_inputs(arguments, dtypes)
