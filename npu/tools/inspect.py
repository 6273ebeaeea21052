"""`stc inspect`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npu.errors import InputError, plain, quoted
from npu.hardware.spec import STCP920, format_size
from npu.tools import options

if TYPE_CHECKING:
    from npu.compiler.compiled import CompiledModel
    from npu.isa.program import Program


def inspect(
    model: options.Model,
    precision: options.Precision = None,
    shape: options.Shapes = None,
    dim: options.Lengths = None,
    level: options.Level = None,
    keep_fp32: options.KeepFp32 = None,
    kernels: options.Kernels = None,
    weights: options.Weights = None,
    graph: Annotated[bool, typer.Option("--graph", help="List the primitives.")] = False,
    schedule: Annotated[bool, typer.Option("--schedule", help="List the groups.")] = False,
    program: Annotated[bool, typer.Option("--program", help="List the instructions.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Give the summary as JSON.")] = False,
    sha256: Annotated[
        bool, typer.Option("--sha256", help="Print the checksum, which covers all its files.")
    ] = False,
) -> None:
    """Show a model as compiled: its inputs and outputs, its graph, schedule or program."""
    if graph + schedule + program + as_json + sha256 > 1:
        raise InputError("give only one of --graph, --schedule, --program, --json and --sha256")
    if sha256:
        from npu.runtime.loading.checksum import HashedModel
        from npu.runtime.loading.selection import select_model
        from npu.runtime.loading.task_files import select_task_files
        from npu.sources.addresses import naming_source
        from npu.sources.resolve import fetched

        with (
            fetched(model, select=select_model, settings=select_task_files) as bundle,
            naming_source(model),
            closing(HashedModel.read(bundle)) as hashed,
        ):
            print(hashed.sha256())
        return

    from npu.runtime.ahead_of_time import with_program
    from npu.runtime.loading.models import open_model, user_options

    shapes, lengths = options.parse_shapes(shape), options.parse_lengths(dim)
    chosen = user_options(
        precision, level, keep_fp32, kernels, shapes=shapes, dims=lengths, weights=weights
    )
    compiled = _with_verified_programs(with_program(open_model(model, chosen), chosen))
    lines: Iterable[str]
    if graph:
        lines = compiled.graph.lines()
    elif schedule:
        lines = _schedule(_program(compiled))
    elif program:
        lines = _listing(compiled)
    else:
        summary = _summary(compiled)
        lines = [json.dumps(summary, indent=2)] if as_json else _text(summary)
    for line in lines:
        print(line)


def _with_verified_programs(compiled: "CompiledModel") -> "CompiledModel":
    """A file's programs are otherwise verified only when run. Those for other cards are dropped."""
    from npu.isa.verification.verifier import verify

    programs = tuple(each for each in compiled.programs if each.spec == STCP920)
    for each in programs:
        verify(each)
    return replace(compiled, programs=programs)


def _listing(compiled: "CompiledModel") -> Iterator[str]:
    """Disassemble the scheduled program for the given shapes, or else the looped one."""
    from npu.compiler.lowering.looped.assumptions import NotLoopableError
    from npu.isa.disassembler import disassemble
    from npu.isa.looped.disassembler import disassemble_looped

    if compiled.graph.is_straight_line and not compiled.programs:
        with suppress(NotLoopableError, ValueError):
            return disassemble_looped(compiled.lower_looped(None, STCP920))
    return disassemble(_program(compiled))


def _program(compiled: "CompiledModel") -> "Program":
    if not compiled.graph.is_straight_line:
        raise InputError(
            "this model's data decides which programs it runs, so shapes are not enough to make "
            "one; run it on real inputs with `stc prof record` or `stc gdb`"
        )
    if compiled.decoder:
        raise InputError(
            "a language model has one looped program, and no groups; list it with --program"
        )
    if not compiled.programs:
        raise InputError(
            "a scheduled program is for fixed shapes: give them with --shape NAME=1x3x224x224 "
            "or --dim NAME=LENGTH"
        )
    return compiled.programs[-1]


def _schedule(program: "Program") -> Iterator[str]:
    for number, group in enumerate(program.groups):
        slices = f"{group.split_factor} slices along {group.split_axis}"
        sources = f", after {', '.join(map(str, group.sources))}" if group.sources else ""
        yield f"group {number}: {slices if group.split_factor > 1 else 'whole'}{sources}"
        for tensor in group.tensors:
            size = format_size(tensor.size_bytes)
            yield f"  {tensor.scope.name:4}{size:>12}  {quoted(tensor.origin)}"


def _summary(compiled: "CompiledModel") -> dict[str, Any]:
    from npu.runtime.programs.signature import Signature
    from npu.runtime.user_files.tensor_files import dtype_name

    signature = Signature(compiled.graph, compiled.edge)
    tensors = {"inputs": signature.inputs, "outputs": signature.outputs}
    return {
        "precision": compiled.precision,
        "level": compiled.level,
        **{
            role: [{"name": x.name, "type": dtype_name(x.dtype), "shape": x.shape} for x in infos]
            for role, infos in tensors.items()
        },
        "primitives": len(compiled.graph.nodes),
        "weights_bytes": len(compiled.weights),
        "language_model": _decoder_summary(compiled),
        "files": sorted(compiled.files),
        "other_graphs_bytes": {name: len(x.weights) for name, x in compiled.companions.items()},
        "programs": [_program_summary(each) for each in compiled.programs],
    }


def _decoder_summary(compiled: "CompiledModel") -> dict[str, Any] | None:
    from npu.compiler.decoding.step import BLOCK_TOKENS

    if (decoder := compiled.decoder) is None:
        return None
    return {
        "context_length": decoder.context_length,
        "vocabulary": decoder.vocabulary,
        "kv_cache_bytes_per_token": decoder.block_bytes // BLOCK_TOKENS,
        "files": sorted(compiled.files),
    }


def _program_summary(program: "Program") -> dict[str, Any]:
    return {
        "input_shapes": [list(tile.shape) for tile in program.inputs],
        "phases": len(program.phases),
        "instructions": program.totals.instructions,
        "macs": program.totals.macs,
        "fp16_macs": program.totals.fp16_macs,
        "int8_macs": program.totals.int8_macs,
        "tensors_ddr_bytes": program.ddr_bytes,
        "groups": [
            {
                "split_axis": group.split_axis or None,
                "split_factor": group.split_factor,
                "sources": group.sources,
                "tensors": [
                    {"node": each.origin, "scope": each.scope.value, "size_bytes": each.size_bytes}
                    for each in group.tensors
                ],
            }
            for group in program.groups
        ],
    }


def _text(summary: dict[str, Any]) -> Iterator[str]:
    yield f"precision   {summary['precision']}"
    yield f"level       -O{summary['level']}"
    for role in ("input", "output"):
        for each in summary[f"{role}s"]:
            shape = ",".join("?" if size is None else str(size) for size in each["shape"])
            yield f"{role:12}{quoted(each['name'])}: {each['type']} [{shape}]"
    yield f"graph       {summary['primitives']:,} primitives"
    yield f"weights     {format_size(summary['weights_bytes'])}"
    if language := summary["language_model"]:
        yield f"context     {language['context_length']:,} tokens"
        yield f"vocabulary  {language['vocabulary']:,} tokens"
        yield f"KV cache    {format_size(language['kv_cache_bytes_per_token'])} a token"
    for name, size_bytes in summary["other_graphs_bytes"].items():
        yield f"also has    the graph {quoted(name)}, with {format_size(size_bytes)} of weights"
    if summary["files"]:
        yield f"files       {', '.join(map(plain, summary['files']))}"
    for each in summary["programs"]:
        share = f", {each['fp16_macs'] / each['macs']:.1%} in FP16" if each["macs"] else ""
        share += f", {each['int8_macs'] / each['macs']:.1%} in INT8" if each["int8_macs"] else ""
        yield f"program     for {', '.join(map(str, each['input_shapes']))}"
        split = sum(group["split_factor"] > 1 for group in each["groups"])
        yield f"            {len(each['groups']):,} groups, {split:,} of them split"
        yield f"            {each['instructions']:,} instructions in {each['phases']:,} phases"
        yield f"            {each['macs']:,} multiply-adds on the MME{share}"
        yield f"            {format_size(each['tensors_ddr_bytes'])} of DDR for tensors"
