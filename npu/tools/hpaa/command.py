"""`stc hpaa`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npu.errors import InputError
from npu.progress import working_on
from npu.tools.options import Inputs, KeepFp32, Kernels, check_output

if TYPE_CHECKING:
    from npu.tools.hpaa.report import Report


def hpaa(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="An .onnx file, or hf://owner/repo.")],
    inputs: Inputs = None,
    fix: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the nodes to keep in FP32 here.")
    ] = None,
    keep_fp32: KeepFp32 = None,
    kernels: Kernels = None,
    tolerance: Annotated[float, typer.Option(help="The relative error that is too much.")] = 0.01,
    every_node: Annotated[bool, typer.Option("--all", help="List every node.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Give every figure as JSON.")] = False,
) -> None:
    """Compare each node of a model in FP16 with FP32, and find where errors start.

    The exit status is 1 if FP16 is too inaccurate on these inputs, unless --fix finds a remedy.
    """
    from npu.compiler.compiled import CompiledModel
    from npu.compiler.names import input_names
    from npu.runtime.loading.models import parsed_model
    from npu.runtime.user_files.kernel_lists import kernels_of
    from npu.runtime.user_files.node_lists import node_names, write_node_list
    from npu.runtime.user_files.tensor_files import read_inputs
    from npu.tools.hpaa import output
    from npu.tools.hpaa.analysis import analyse
    from npu.tools.hpaa.fix import find_fix

    if not 0 < tolerance < 1:
        raise InputError(f"--tolerance must lie between 0 and 1, not {tolerance}")
    if fix:
        check_output(fix, ".txt")
    kept, parsed = node_names(keep_fp32), context.with_resource(parsed_model(model))
    if isinstance(parsed, CompiledModel):
        raise InputError(f"{model} is compiled, and may lack its FP32 weights; give its ONNX file")
    feeds, custom = read_inputs(inputs or [], input_names(parsed.proto)), kernels_of(kernels)

    def analyse_keeping(names: Sequence[str]) -> "Report":
        with working_on(f"Comparing each node, with {len(names)} kept in FP32"):
            return analyse(parsed, feeds, names, tolerance, custom)

    report = analyse_keeping(kept)
    document = output.as_json(report)
    if not as_json:
        print(*output.as_text(report, every_node), sep="\n", flush=True)
    try:
        if fix:
            names, fixed = find_fix(report, kept, analyse_keeping)
            write_node_list(fix, "Nodes to keep in FP32, for --keep-fp32", names)
            document["fix"] = {"nodes": names, **output.summary(fixed)}
            if not as_json:
                print(f"\nWrote {fix}, for --keep-fp32. With its nodes ({len(names)}) in FP32:")
                print(*output.verdict(fixed), sep="\n")
    finally:  # The analysis is worth having even if no fix is found.
        if as_json:
            print(json.dumps(document, indent=2))
    if not fix and not report.is_sound:
        raise typer.Exit(1)
