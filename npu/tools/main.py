"""The entry point of `stc`: finds the subcommand, imports only that one, and reports its errors."""

import io
import os
import sys
from contextlib import nullcontext
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from npu.errors import NpuError
from npu.progress import listening
from npu.tools.progress_lines import ProgressLines

# Each entry point of this group is a function with typer's annotations, or a Typer of subcommands.
# Its module must import heavy packages inside the function, since `stc --help` loads them all.
COMMAND_GROUP = "stream_npu.commands"
_STDOUT, _STDERR = 1, 2
_INTERRUPTED = 130


def main() -> None:
    _run(sys.argv[1:])


def smi_main() -> None:
    _run(["smi", *sys.argv[1:]])


def _run(arguments: list[str]) -> None:
    # A name that the locale cannot encode is escaped, as Python does on standard error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with listening(ProgressLines()) if os.isatty(_STDERR) else nullcontext():
            _call(arguments)
    except NpuError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # As after `| head`. Python would try to flush once more, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)
        sys.exit(1)


def _call(arguments: list[str]) -> None:
    try:
        if arguments == ["smi"]:  # It is polled, and Typer imports pydantic to parse even nothing.
            entry_points(group=COMMAND_GROUP)["smi"].load()()
        else:
            application(arguments)(arguments, prog_name="stc")
    finally:
        print(end="", flush=True)  # Now, while a closed pipe can still be caught.


def application(arguments: list[str]) -> typer.Typer:
    """The application, with only the subcommand that these arguments call, or else with all."""
    commands = sorted(entry_points(group=COMMAND_GROUP), key=lambda entry: entry.name)
    called = [entry for entry in commands if [entry.name] == arguments[:1]]
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Importing rich for the help would be a third of the start-up time.
    )
    app.callback()(_root)
    for entry in called or commands:
        command = entry.load()
        # Given whole, or the list of commands would cut it off at the end of its line.
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=entry.name, short_help=command.info.help)
        else:
            app.command(entry.name, short_help=(command.__doc__ or "").partition("\n")[0])(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stream-npu {version('stream-npu')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile, run and serve models on an emulated STCP920 NPU card."""
