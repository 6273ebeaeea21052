"""Arguments that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from npu.errors import InputError, quoted
from npu.files import check_destination
from npu.hardware.spec import format_size

Model = Annotated[
    str,
    typer.Argument(
        help="An .onnx or .stcm file, a folder, or hf://owner/repo[@revision].", show_default=False
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(
        help="fp32, which converts nothing; or the lossy fp16 or int8. "
        "By default fp32, or what a .stcm file has.",
        show_default=False,
    ),
]
CardPrecision = Annotated[
    str | None,
    typer.Option(
        help="fp16, fp32 or int8. By default fp16, as on the real card, or what a .stcm file has.",
        show_default=False,
    ),
]
Weights = Annotated[
    str | None,
    typer.Option(
        metavar="int8|int4",
        help="Quantise a language model's weights, which is lossy. By default they stay as stored.",
        show_default=False,
    ),
]
PromptTokens = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="The length of a language model's prompt. By default 256, or half a shorter context.",
        show_default=False,
    ),
]
Level = Annotated[
    int | None,
    typer.Option(
        "-O",
        metavar="LEVEL",
        min=0,
        max=3,
        help="Optimisation level, -O0 to -O3. By default -O3, or what a .stcm file has.",
        show_default=False,
    ),
]
KeepFp32 = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Nodes to keep in FP32, as `stc hpaa --fix` writes them."),
]
Kernels = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.py", help="A Python file of custom kernels, which is run. Repeatable."
    ),
]
Calibration = Annotated[
    Path | None,
    typer.Option(metavar="FILE.npz", help="Samples of the inputs, for --precision int8."),
]
StrictFp16 = Annotated[
    bool,
    typer.Option("--strict-fp16", help="Fail a run that overflows FP16, with no FP32 retry."),
]
Watch = Annotated[
    list[str] | None,
    typer.Option(metavar="TENSOR", help="Make this tensor an extra output. Repeatable."),
]
Threads = Annotated[
    int | None,
    typer.Option(help="Host threads for one run. By default, all that the process may use."),
]
Clusters = Annotated[
    int,
    typer.Option(metavar="N", min=1, help="Split a run over N NPC clusters, by batch or layers."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="FILE.npz, NAME=FILE.npy, or FILE.npy for the only input."),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="FILE.npz, or FILE.npy for the only output.")
]
OutputsAsJson = Annotated[bool, typer.Option("--json", help="Print the outputs, whole, as JSON.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="An input's shape. Repeatable."),
]
Lengths = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=LENGTH",
        help="The length of every axis of this name, in inputs with no --shape. Repeatable.",
    ),
]

_MAX_DIGITS = 18  # Any such length fits ONNX's INT64.
_MODEL_SUFFIXES = (".onnx", ".onnx_data", ".data", ".safetensors", ".stcm")
_FORMAT_SUFFIXES = (*_MODEL_SUFFIXES, ".npz", ".npy", ".py", ".stcp")


def check_output(path: Path, suffix: str, *sources: Path | None) -> None:
    """Refuse an input, or another format's suffix, so that a typo cannot overwrite a model."""
    if path.suffix != suffix and path.suffix in _FORMAT_SUFFIXES:
        raise InputError(f"cannot write {path}: {path.suffix} is for other files; name it {suffix}")
    check_destination(path, sources)


def say_written(path: Path, *facts: str) -> None:
    if path.is_file():  # A pipe or a device may be standard output itself.
        print(f"wrote {path}: {', '.join([*facts, format_size(path.stat().st_size)])}")


def parse_shapes(arguments: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for argument in arguments or ():
        name, equals, text = argument.rpartition("=")
        sizes = text.split("x") if text else []
        if not equals or not all(map(_is_length, sizes)):
            raise InputError(f"--shape {quoted(argument)}: expected NAME=1x3x224x224")
        if name in shapes:
            raise InputError(f"--shape: input {quoted(name)} is given twice")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def parse_lengths(arguments: Sequence[str] | None) -> dict[str, int]:
    lengths = {}
    for argument in arguments or ():
        name, _, text = argument.rpartition("=")
        if not name or not _is_length(text):
            raise InputError(
                f"--dim {quoted(argument)}: expected an axis's name and a whole number, "
                "such as batch_size=8"
            )
        if name in lengths:
            raise InputError(f"--dim: axis {quoted(name)} is given twice")
        lengths[name] = int(text)
    return lengths


def _is_length(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MAX_DIGITS
