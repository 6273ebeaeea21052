"""`stc gdb`."""

import io
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from npu.errors import InputError
from npu.tools.options import Clusters, Inputs, KeepFp32, Kernels, Level, Output, Precision


def gdb(
    program: Annotated[
        str,
        typer.Argument(
            help="An .onnx or .stcm file, hf://owner/repo, or a Python script.", show_default=False
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's, after --.", show_default=False)
    ] = None,
    inputs: Inputs = None,
    output: Output = None,
    precision: Precision = None,
    level: Level = None,
    keep_fp32: KeepFp32 = None,
    kernels: Kernels = None,
    clusters: Clusters = 1,
    files: Annotated[
        list[Path] | None,
        typer.Option("-x", metavar="FILE", help="Run the commands in this file. Repeatable."),
    ] = None,
    texts: Annotated[
        list[str] | None,
        typer.Option("-ex", metavar="COMMAND", help="Run this command. Repeatable."),
    ] = None,
    batch: Annotated[
        bool, typer.Option("--batch", "-batch", help="Exit after -x and -ex.")
    ] = False,
) -> None:
    """Debug a model, or a script's kernels and models, on the reference interpreter."""
    from npu.runtime.loading.models import user_options
    from npu.tools.gdb.debuggee.targets import ModelTarget, ScriptTarget, Target
    from npu.tools.gdb.debuggee.thread import Debuggee
    from npu.tools.gdb.debugger import Debugger
    from npu.tools.gdb.shell.commands import Commands
    from npu.tools.gdb.shell.console import Console

    target: Target
    if program.endswith(".py"):
        settings = (inputs or None, kernels or None, output, precision, level, keep_fp32)
        if clusters > 1 or any(each is not None for each in settings):
            raise InputError("a script loads its own models; put its arguments after --")
        target = ScriptTarget(Path(program), arguments or [])
    elif arguments:
        raise InputError("only a script takes arguments; give a model's inputs with -i")
    else:
        options = user_options(precision, level, keep_fp32, kernels)
        target = ModelTarget(program, options, clusters, inputs or [], output)

    if isinstance(sys.stdout, io.TextIOWrapper):  # A program at a pipe waits for each answer.
        sys.stdout.reconfigure(line_buffering=True)
    if isinstance(sys.stdin, io.TextIOWrapper):  # A piped script is read as one given to -x is.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
    debuggee = Debuggee()
    debugger = Debugger(target, debuggee)
    opening = _in_order(files or [], texts or [], sys.argv)
    with debuggee.attached():
        try:
            status = Console(Commands(debugger, _on_ctrl_c)).run(opening, batch)
        finally:
            debugger.kill()
    raise typer.Exit(status)


@contextmanager
def _on_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    usual = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _in_order(files: Sequence[Path], texts: Sequence[str], argv: Sequence[str]) -> list[Path | str]:
    """-x and -ex in the order typed, as in gdb. Typer keeps the order only within each option."""
    left: dict[str, list[Path | str]] = {"-x": list(files), "-ex": list(texts)}
    ordered = []
    for word in argv:
        for flag, values in left.items():
            if word.startswith(flag) and values:
                ordered.append(values.pop(0))
    return [*ordered, *left["-x"], *left["-ex"]]
