"""Where commands come from: arguments, files, a pipe or a terminal."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from npu.errors import NpuError, quoted
from npu.tools.gdb.breakpoints.breakpoint import VALUES
from npu.tools.gdb.shell import views
from npu.tools.gdb.shell.commands import COMMANDS, Commands, Quit

PROMPT = "(stc-gdb) "
FAILED, FOUND_VALUE = 1, 3  # Exit statuses. Typer has 2, for a bad command line.


class Console:
    """A command that fails is reported, and the next is taken."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._has_failed = False

    def run(self, opening: Iterable[Path | str], batch: bool) -> int:
        """Run these files and commands, then what stdin gives. Gives the exit status."""
        is_terminal = not batch and sys.stdin.isatty()
        try:
            if batch:
                self._run_all(opening)
            else:
                with suppress(KeyboardInterrupt):
                    self._run_all(opening)
                self._read_commands(is_terminal)
        except Quit as ending:
            if ending.status is not None:
                return ending.status
        if is_terminal:
            return 0
        if self._has_failed:
            return FAILED
        return FOUND_VALUE if self._commands.debugger.has_found_value else 0

    def _run_all(self, commands: Iterable[Path | str]) -> None:
        for each in commands:
            try:
                if isinstance(each, Path):
                    self._commands.run_script(each)
                else:
                    self._commands.execute(each)
            except NpuError as error:
                self._has_failed = True
                print(f"error: {error}", file=sys.stderr)

    def _read_commands(self, is_terminal: bool) -> None:
        """Ctrl-C only leads to the next command, also for a program that drives a pipe."""
        if is_terminal:
            self._edit_lines()
            print("Type `help` for the commands.")
        while True:
            try:
                line = input(PROMPT if is_terminal else "")
                self._run_all([line.strip() or self._commands.repeatable * is_terminal])
            except KeyboardInterrupt:
                print(end="\n" * is_terminal)
            except EOFError:
                print(end="quit\n" * is_terminal)
                return

    def _edit_lines(self) -> None:
        """Gives `input` a history, and completion with Tab."""
        try:
            import readline
        except ImportError:  # Python can be built without it.
            return

        def complete(start: str, number: int) -> str | None:
            words = self._words_after(readline.get_line_buffer()[: readline.get_begidx()].strip())
            found = [word for word in words if word.startswith(start)]
            return found[number] if number < len(found) else None

        readline.set_completer(complete)
        readline.set_completer_delims(" ")
        is_libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")

    def _words_after(self, command: str) -> Iterable[str]:
        debugger = self._commands.debugger
        if command in ("", "help"):
            return COMMANDS
        if command in ("i", "info"):
            return views.TOPICS
        if command in ("b", "break", "tbreak"):
            names = debugger.target.nodes
            plain = {x for x in names if x.isprintable() and " " not in x and x not in VALUES}
            return [*VALUES, *(name if name in plain else quoted(name) for name in names)]
        tiles = views.named_tiles(debugger.launch, debugger.place) if debugger.launch else {}
        return [f"${name}" for name in tiles]
