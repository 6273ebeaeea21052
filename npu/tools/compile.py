"""`stc compile`."""

from pathlib import Path
from typing import Annotated

import typer

import npu
from npu.tools import options


def compile_model(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .stcm file to write.")],
    precision: options.Precision = None,
    weights: options.Weights = None,
    shape: options.Shapes = None,
    dim: options.Lengths = None,
    level: options.Level = None,
    keep_fp32: options.KeepFp32 = None,
    kernels: options.Kernels = None,
    watch: options.Watch = None,
    calibration: options.Calibration = None,
) -> None:
    """Compile a model into a .stcm file. It takes any shape, and starts fastest at --shape."""
    source = None if output.suffix == ".stcm" else Path(model)  # That may gain a program in place.
    options.check_output(output, ".stcm", source, keep_fp32, calibration)
    compiled = npu.compile(
        model,
        precision,
        options.parse_shapes(shape),
        dims=options.parse_lengths(dim),
        keep_fp32=keep_fp32,
        kernels=kernels,
        watch=watch or (),
        calibration=calibration,
        level=level,
        weights=weights,
    )
    compiled.save(output)
    options.say_written(output, compiled.precision)
