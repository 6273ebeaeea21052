"""The commands that resume a run, and what they print when it stops."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from npu.emulator.reference import Place
from npu.errors import InputError
from npu.isa.origins import source_of
from npu.tools.gdb.debuggee.launch import Launch
from npu.tools.gdb.debugger import Debugger, Until
from npu.tools.gdb.shell import views

# While it is open, Ctrl-C calls the function instead of raising KeyboardInterrupt.
OnCtrlC = Callable[[Callable[[], None]], AbstractContextManager[object]]


class Runner:
    """After Ctrl-C, each shows where the run has stopped and then raises KeyboardInterrupt."""

    def __init__(self, debugger: Debugger, on_ctrl_c: OnCtrlC) -> None:
        self._debugger, self._on_ctrl_c = debugger, on_ctrl_c

    def run(self) -> None:
        self._debugger.start()
        self.proceed()

    def start(self) -> None:
        self._debugger.start()
        self._move(lambda: self._debugger.resume(_anywhere))

    def proceed(self) -> None:
        self._move(self._debugger.resume)

    def finish(self) -> None:
        if (launch := self._debugger.stopped()).outcome:
            raise InputError("this program has no more to run; use `continue`")
        self._move(lambda: self._debugger.resume(to_end_of=launch))

    def step(self, count: int, by_line: bool, by_node: bool) -> None:
        """A breakpoint on the way ends the steps."""

        def steps() -> str | None:
            for _ in range(count):
                if (reason := self._debugger.resume(self._goal(by_line, by_node))) != "":
                    return reason
            return ""

        self._move(steps)

    def _goal(self, by_line: bool, by_node: bool) -> Until:
        start, here, npc = self._debugger.launch, self._debugger.place, self._debugger.chosen.npc

        def is_in_new_node(launch: Launch, place: Place) -> bool:
            return launch.begins(place, npc) is not None

        if not (by_line and here and source_of(here.instruction.origin)):
            return is_in_new_node if by_node else _anywhere
        line = start, here.owner.name, here.instruction.origin
        return lambda launch, place: (launch, place.owner.name, place.instruction.origin) != line

    def _move(self, go: Callable[[], str | None]) -> None:
        debugger = self._debugger
        debugger.is_interrupted = False
        with self._on_ctrl_c(lambda: setattr(debugger, "is_interrupted", True)):
            reason = go()
        if reason is None:
            print("The run has ended.")
            for number, each in debugger.breakpoints.items():
                if each.is_enabled and not each.hits:
                    print(f"Breakpoint {number} was not hit: {each}")
        elif reason:
            print(reason)
        if debugger.launch:
            print("\n".join(views.where(debugger)))
        if debugger.is_interrupted:
            raise KeyboardInterrupt


def _anywhere(launch: Launch, place: Place) -> bool:
    return True
