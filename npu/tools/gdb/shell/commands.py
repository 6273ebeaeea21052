"""The debugger's commands. Each one's docstring is its help: how it is typed, then what it does."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from difflib import get_close_matches
from pathlib import Path

from npu.errors import InputError, NpuError, plain, quoted
from npu.hardware.spec import MIB
from npu.isa.origins import Source, source_of
from npu.runtime.user_files.tensor_files import write_outputs
from npu.text_files import read_text
from npu.tools.gdb.breakpoints.breakpoint import Breakpoint, Scope
from npu.tools.gdb.debugger import Debugger
from npu.tools.gdb.shell import views
from npu.tools.gdb.shell.memories import assign, locate
from npu.tools.gdb.tile_syntax import format_values, parse_count

# gdb's own abbreviations and synonyms.
_SYNONYMS = {
    "break": "b",
    "continue": "c",
    "delete": "d",
    "info": "i",
    "list": "l",
    "next": "n",
    "print": "p x",
    "quit": "exit",
    "run": "r",
    "start": "starti",
    "step": "s",
    "stepi": "si ni nexti",
    "where": "f frame bt backtrace",
}
ALIASES = {word: name for name, words in _SYNONYMS.items() for word in words.split()}
_TOPIC_ALIASES = {"threads": "npcs", "locals": "tiles", "watchpoints": "breakpoints"}
_MAX_SCRIPT_BYTES = 16 * MIB  # A `set` can list every element of a tile.
_REPEATED = ("continue", "next", "step", "stepi")
# While it is open, Ctrl-C calls the function instead of raising KeyboardInterrupt.
OnCtrlC = Callable[[Callable[[], None]], AbstractContextManager[object]]


class Quit(Exception):  # noqa: N818  It is no error.
    def __init__(self, status: int | None) -> None:
        self.status = status


class Commands:
    """`repeatable` is what an empty line does at a terminal."""

    def __init__(self, debugger: Debugger, on_ctrl_c: OnCtrlC) -> None:
        self.debugger, self._on_ctrl_c = debugger, on_ctrl_c
        self.repeatable = ""
        self._open_scripts: list[Path] = []

    def execute(self, line: str) -> None:
        if not (line := line.strip()) or line.startswith("#"):
            return
        self.repeatable = ""
        if "\0" in line:
            raise InputError(f"{quoted(line)} is not text")
        word, text = _split(line)
        name = _resolve(word or line, COMMANDS, ALIASES, "command")
        if text and usage(name) == name:
            raise InputError(f"`{name}` takes no arguments, and got {quoted(text)}")
        if not text and re.match(r"\S+ \w", usage(name)):
            raise InputError(f"usage: {usage(name)}")
        COMMANDS[name](self, text)
        self.repeatable = line if name in _REPEATED else ""

    def run_script(self, path: Path) -> None:
        """The first command that fails ends it."""
        lines = read_text(path, _MAX_SCRIPT_BYTES).split("\n")
        if (resolved := path.resolve()) in self._open_scripts:
            raise InputError(f"{plain(path)} runs itself")
        self._open_scripts.append(resolved)
        try:
            for number, line in enumerate(lines, 1):
                try:
                    self.execute(line)
                except NpuError as error:
                    raise InputError(f"{plain(path)}:{number}: {error}") from None
        finally:
            self._open_scripts.pop()

    def do_break(self, text: str, is_temporary: bool = False) -> None:
        """break [WHERE] [cluster N] [npc N]
        Stop at a NODE, FILE.py:LINE, *PHASE/LIST/POSITION, nan, inf or overflow. By default, here.
        """
        text, scope = Scope.split(text)
        if not text and self.debugger.place is None:
            raise InputError("say where: a node, FILE.py:LINE, *2/npc0/5, nan, inf or overflow")
        text = text or f"*{self.debugger.place}"
        breakpoint = Breakpoint.parse(text, scope, self.debugger.target, self._path())
        breakpoint.is_temporary = is_temporary
        self._add(breakpoint)

    def do_tbreak(self, text: str) -> None:
        """tbreak [WHERE] [cluster N] [npc N]
        As break, but only once.
        """
        self.do_break(text, is_temporary=True)

    def do_watch(self, text: str) -> None:
        """watch TILE
        Stop after an instruction that changes the tile.
        """
        located = locate(self.debugger, text)
        self._add(Breakpoint(located.scope, tile=located.tile))

    def do_delete(self, text: str) -> None:
        """delete [NUMBER ...]
        Remove these breakpoints, or all.
        """
        for number in self._numbered(text):
            del self.debugger.breakpoints[number]

    def do_disable(self, text: str) -> None:
        """disable [NUMBER ...]
        Turn these breakpoints off, or all.
        """
        for each in self._numbered(text).values():
            each.is_enabled = False

    def do_enable(self, text: str) -> None:
        """enable [NUMBER ...]
        Turn them on again.
        """
        for each in self._numbered(text).values():
            each.is_enabled = True

    def do_ignore(self, text: str) -> None:
        """ignore NUMBER COUNT
        Skip the next COUNT hits of a breakpoint.
        """
        number, count = _split(text)
        for each in self._numbered(number or text).values():
            each.hits_to_ignore = parse_count(count, least=0)

    def do_run(self, _: str) -> None:
        """run
        Run from the beginning.
        """
        self.debugger.start()
        self._move(self.debugger.resume)

    def do_start(self, _: str) -> None:
        """start
        Run from the beginning, and stop before the first instruction.
        """
        self.debugger.start()
        self._move(lambda: self.debugger.step(1))

    def do_continue(self, _: str) -> None:
        """continue
        Resume the run.
        """
        self._move(self.debugger.resume)

    def do_stepi(self, text: str) -> None:
        """stepi [COUNT]
        Run one instruction.
        """
        self._move(lambda: self.debugger.step(parse_count(text or "1")))

    def do_step(self, text: str) -> None:
        """step [COUNT]
        Run to a kernel's next line or, elsewhere, to the next instruction.
        """
        self._move(lambda: self.debugger.step(parse_count(text or "1"), by_line=True))

    def do_next(self, text: str) -> None:
        """next [COUNT]
        Run to a kernel's next line or, elsewhere, to the next node.
        """
        self._move(lambda: self.debugger.step(parse_count(text or "1"), by_line=True, by_node=True))

    def do_finish(self, _: str) -> None:
        """finish
        Run to the end of this cluster's program, and stop before the host reads its outputs.
        """
        if (launch := self.debugger.stopped()).outcome:
            raise InputError("this program has no more to run; use `continue`")
        self._move(lambda: self.debugger.resume(to_end_of=launch))

    def do_kill(self, _: str) -> None:
        """kill
        End the run.
        """
        if not self.debugger.is_running:
            raise InputError("nothing is running")
        self.debugger.kill()

    def do_focus(self, text: str) -> None:
        """focus [cluster N] [npc N] [all]
        Choose whose memories are shown, and whose instructions steps stop at; all is anyone's.
        """
        rest, scope = Scope.split(text)
        if rest and text != "all":
            raise InputError(f"expected `cluster N`, `npc N` or `all`, got {quoted(text)}")
        if text:
            kept = scope.cluster is None and not rest
            self.debugger.focus(self.debugger.chosen._replace(npc=scope.npc) if kept else scope)
        print(f"Focus on {str(self.debugger.chosen) or 'all'}.")
        if self.debugger.launch:
            self.do_where("")

    def do_where(self, _: str) -> None:
        """where
        Show the cluster, NPC, node, line and instruction.
        """
        _show(views.where(self.debugger))

    def do_print(self, text: str) -> None:
        """print[/x] TILE
        Show a tile, such as $in0[2, :4] or l1@0x40 FP16 [4,8]; with /x, its bits.
        """
        located = locate(self.debugger, text.removeprefix("/x"))
        print(f"{located} =\n{format_values(located.array, as_bits=text.startswith('/x'))}")

    def do_set(self, text: str) -> None:
        """set TILE = VALUES
        Write one value to all of a tile, one to each element, or the contents of FILE.npy.
        """
        assign(self.debugger, text.removeprefix("var "))

    def do_dump(self, text: str) -> None:
        """dump FILE.npy TILE
        Save a tile.
        """
        if not (found := re.fullmatch(r"(.+?\.npy)\s+(.+)", text)):
            raise InputError(f"usage: {usage('dump')}")
        write_outputs(Path(found[1]), {"tile": locate(self.debugger, found[2]).array})

    def do_disassemble(self, text: str) -> None:
        """disassemble [PHASE[/LIST] | all]
        List instructions. By default, those around this one.
        """
        _show(views.listing(self.debugger, text))

    def do_list(self, text: str) -> None:
        """list [LINE]
        Show the kernel's source around a line. By default, this one.
        """
        current, path = self._source(), self._path()
        if path is None or not (text or current):
            raise InputError("this is no line of a kernel; `disassemble` lists the instructions")
        around = current if current and not text else Source(path, parse_count(text))
        _show(views.source_listing(around, current, self.debugger.source_folders))

    def do_directory(self, text: str) -> None:
        """directory FOLDER
        Look there first for the source of a .stcm file's kernels.
        """
        self.debugger.source_folders.insert(0, Path(text))

    def do_info(self, text: str) -> None:
        """info TOPIC
        List the breakpoints, clusters, memories, nodes, npcs or tiles.
        """
        _show(views.TOPICS[_resolve(text, views.TOPICS, _TOPIC_ALIASES, "topic")](self.debugger))

    def do_echo(self, text: str) -> None:
        """echo [TEXT]
        Print a line.
        """
        print(plain(text))

    def do_source(self, text: str) -> None:
        """source FILE
        Run the commands in a file, until one fails.
        """
        self.run_script(Path(text))

    def do_help(self, text: str) -> None:
        """help [COMMAND]
        Explain one command, or all.
        """
        for name in [_resolve(text, COMMANDS, ALIASES, "command")] if text else COMMANDS:
            others = ", ".join(alias for alias, own in ALIASES.items() if own == name)
            print(f"{usage(name)}{f'    (also {others})' * bool(others)}\n    {purpose(name)}")

    def do_quit(self, text: str) -> None:
        """quit [STATUS]
        Exit, with this status if there is one.
        """
        raise Quit(parse_count(text, least=0, most=255) if text else None)

    def _move(self, go: Callable[[], str | None]) -> None:
        """Show where the run stops and then, if Ctrl-C stopped it, raise KeyboardInterrupt."""
        self.debugger.is_interrupted = False
        with self._on_ctrl_c(lambda: setattr(self.debugger, "is_interrupted", True)):
            reason = go()
        _show(views.stop(self.debugger, reason))
        if self.debugger.is_interrupted:
            raise KeyboardInterrupt

    def _add(self, breakpoint: Breakpoint) -> None:
        print(f"Breakpoint {self.debugger.add(breakpoint)} at {breakpoint}")

    def _numbered(self, text: str) -> dict[int, Breakpoint]:
        every = self.debugger.breakpoints
        numbers = [parse_count(word) for word in text.split()] or list(every)
        if missing := [number for number in numbers if number not in every]:
            raise InputError(f"there is no breakpoint {missing[0]}; `info breakpoints` lists them")
        return {number: every[number] for number in numbers}

    def _source(self) -> Source | None:
        place = self.debugger.place
        return source_of(place.instruction.origin) if place else None

    def _path(self) -> str | None:
        """The file that a bare line number is in."""
        return source.path if (source := self._source()) else self.debugger.target.path


COMMANDS: dict[str, Callable[[Commands, str], None]] = {
    name.removeprefix("do_"): each for name, each in vars(Commands).items() if name[:3] == "do_"
}


def usage(name: str) -> str:
    return inspect.cleandoc(COMMANDS[name].__doc__ or name).partition("\n")[0]


def purpose(name: str) -> str:
    return inspect.cleandoc(COMMANDS[name].__doc__ or name).partition("\n")[2].strip()


def _split(line: str) -> tuple[str, str]:
    """The first word, which a slash also ends, and the rest."""
    word = re.split(r"[\s/]", line, maxsplit=1)[0]
    return word, line[len(word) :].strip()


def _resolve(word: str, names: Iterable[str], aliases: dict[str, str], what: str) -> str:
    """As in gdb, any unambiguous prefix of a name is accepted."""
    every = {name: name for name in names} | aliases
    if word in every:
        return every[word]
    found = sorted({name for each, name in every.items() if each.startswith(word)})
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{quoted(word)} could be {' or '.join(found)}")
    similar = get_close_matches(word, every, 1)
    advice = f"did you mean {similar[0]}?" if similar else "`help` lists them"
    raise InputError(f"there is no {what} {quoted(word)}; {advice}")


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
