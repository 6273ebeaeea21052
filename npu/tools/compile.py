"""`stc compile`."""

from pathlib import Path
from typing import Annotated

import typer

import npu
from npu.hardware.spec import format_size
from npu.tools.options import (
    KeepFp32,
    Kernels,
    Lengths,
    Level,
    Model,
    Precision,
    Shapes,
    Watch,
    check_output,
    parse_lengths,
    parse_shapes,
)


def compile_model(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .stcm file to write.")],
    precision: Precision = None,
    shape: Shapes = None,
    dim: Lengths = None,
    level: Level = None,
    keep_fp32: KeepFp32 = None,
    kernels: Kernels = None,
    watch: Watch = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Samples of the inputs, for --precision int8."),
    ] = None,
) -> None:
    """Compile a model into a .stcm file. It takes any shape, and starts fastest at --shape."""
    check_output(output, ".stcm")
    compiled = npu.compile(
        model,
        precision,
        parse_shapes(shape),
        dims=parse_lengths(dim),
        keep_fp32=keep_fp32,
        kernels=kernels,
        watch=watch or (),
        calibration=calibration,
        level=level,
    )
    compiled.save(output)
    print(f"wrote {output}: {compiled.precision}, {format_size(output.stat().st_size)}")
