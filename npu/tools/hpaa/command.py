"""`stc hpaa`."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from npu.errors import InputError
from npu.progress import working_on
from npu.tools.options import Calibration, Inputs, KeepFp32, Kernels, check_output

if TYPE_CHECKING:
    from npu.compiler.frontend.tensors import OnnxModel
    from npu.tools.hpaa.report import Report

# For INT8, that is a signal-to-noise ratio of 20 dB, or a cosine of 0.995.
_TOLERANCES = {"fp16": 0.01, "int8": 0.1}


def hpaa(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="An .onnx file, or hf://owner/repo.")],
    inputs: Inputs = None,
    precision: Annotated[
        Literal["fp16", "int8"] | None,
        typer.Option(help="By default int8 for a quantised or calibrated model, and else fp16."),
    ] = None,
    calibration: Calibration = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="FLOAT.onnx", help="Compare the outputs with this model's."),
    ] = None,
    accumulate: Annotated[
        Literal["fp32", "fp16"],
        typer.Option(help="How FP16 products are summed. The vendor's simulator uses fp16."),
    ] = "fp32",
    fix: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the nodes to keep in FP32 here.")
    ] = None,
    keep_fp32: KeepFp32 = None,
    kernels: Kernels = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The relative error that is too much. By default 0.01, or 0.1 for int8."),
    ] = None,
    every_node: Annotated[bool, typer.Option("--all", help="List every node.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Give every figure as JSON.")] = False,
) -> None:
    """Compare each node of a model in FP16 or INT8 with FP32, and find where errors start.

    The exit status is 1 if it is too inaccurate on these inputs, unless --fix finds a remedy.
    """
    from npu.compiler.names import input_names
    from npu.runtime.loading.calibration import observe_ranges
    from npu.runtime.user_files.kernel_lists import kernels_of
    from npu.runtime.user_files.node_lists import node_names, write_node_list
    from npu.runtime.user_files.tensor_files import read_inputs
    from npu.tools.hpaa import output
    from npu.tools.hpaa.analysis import analyse
    from npu.tools.hpaa.fake_quantisation import is_quantised
    from npu.tools.hpaa.fix import find_fix
    from npu.tools.hpaa.subject import Method

    if tolerance is not None and not 0 < tolerance < 1:
        raise InputError(f"--tolerance must lie between 0 and 1, not {tolerance}")
    if fix:
        check_output(fix, ".txt", Path(model), calibration)
    kept, parsed = node_names(keep_fp32), _onnx_model(context, model)
    quantised = is_quantised(parsed.proto)
    chosen = precision or ("int8" if calibration or quantised else "fp16")
    _check_int8(chosen == "int8", quantised, bool(calibration), accumulate, bool(fix or kept))
    method = Method(
        int8=chosen == "int8",
        calibration=partial(observe_ranges, calibration) if calibration else None,
        fp16_sums=accumulate == "fp16",
        reference=_onnx_model(context, reference) if reference else None,
    )
    feeds, custom = read_inputs(inputs or [], input_names(parsed.proto)), kernels_of(kernels)

    def analyse_keeping(names: Sequence[str]) -> "Report":
        with working_on(f"Comparing each node, with {len(names)} kept in FP32"):
            return analyse(parsed, feeds, names, tolerance or _TOLERANCES[chosen], custom, method)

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


def _onnx_model(context: typer.Context, source: str) -> "OnnxModel":
    from npu.compiler.compiled import CompiledModel
    from npu.runtime.loading.models import parsed_model

    parsed = context.with_resource(parsed_model(source))
    if isinstance(parsed, CompiledModel):
        raise InputError(
            f"{source} is compiled, and may lack its FP32 weights; give its ONNX file, with "
            "--calibration if it was calibrated"
        )
    return parsed


def _check_int8(
    int8: bool, quantised: bool, calibrated: bool, accumulate: str, keeps_nodes: bool
) -> None:
    if calibrated and not int8:
        raise InputError("calibration is for the precision int8: ask for that, or leave it out")
    if not int8:
        return
    if accumulate == "fp16":
        raise InputError("--accumulate is for the precision fp16: sums of INT8 products are exact")
    if quantised and (calibrated or keeps_nodes):
        raise InputError(
            "the model is quantised already, so it takes no --calibration, --fix or --keep-fp32; "
            "use those on its float original"
        )
    if not (quantised or calibrated):
        raise InputError("the model quantises nothing, so int8 needs --calibration samples.npz")
