"""`stc compile`."""

from pathlib import Path
from typing import Annotated

import typer

import npu
from npu.errors import InputError
from npu.hardware.spec import format_size
from npu.tools.options import Model, Precision, Shapes, parse_shapes


def compile_model(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .stcm file to write.")],
    precision: Precision = None,
    shape: Shapes = None,
) -> None:
    """Compile a model into a .stcm file. It takes any shape, and starts fastest at --shape."""
    if output.suffix == ".onnx":
        raise InputError(f"cannot write {output}: a compiled model is not ONNX; name it .stcm")
    compiled = npu.compile(model, precision, parse_shapes(shape))
    compiled.save(output)
    print(f"wrote {output}: {compiled.precision}, {format_size(output.stat().st_size)}")
