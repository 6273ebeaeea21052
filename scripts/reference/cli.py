"""cli.md: every `stc` command and option, as `--help` describes it."""

from collections.abc import Iterator
from typing import Any

import typer

from npu.tools.main import application
from scripts.reference.markdown import document, table


def page() -> str:
    return document(
        "Commands",
        "Every command also takes `--help`. See [what is public](public.md#commands) for the exit "
        "statuses.",
        *_sections("stc", typer.main.get_command(application([]))),
    )


def _sections(name: str, command: Any) -> Iterator[str]:
    context = typer.Context(command)
    records = filter(None, (each.get_help_record(context) for each in command.params))
    yield f"## `{name}`"
    yield command.help
    yield table(["Argument or option", "Meaning"], ((f"`{x}`", text) for x, text in records))
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from _sections(f"{name} {word}", subcommand)
