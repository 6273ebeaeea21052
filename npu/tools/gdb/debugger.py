"""Runs the debuggee's programs until something stops them, and keeps the focus."""

import os
from collections.abc import Callable
from itertools import count
from pathlib import Path

from npu.emulator.reference import Place
from npu.errors import InputError
from npu.hardware.access.holder import held_clusters
from npu.isa.dtypes import Array
from npu.isa.memory import allocate
from npu.isa.origins import source_of
from npu.isa.status import LaunchResult, Status
from npu.tools.gdb.breakpoints.breakpoint import Breakpoint, Scope
from npu.tools.gdb.debuggee.launch import Launch
from npu.tools.gdb.debuggee.targets import Target
from npu.tools.gdb.debuggee.thread import Debuggee

# Whether to stop before this instruction.
_Until = Callable[[Launch, Place], bool]
INTERRUPTED = "Interrupted."
_ENDING_S = 5.0  # For a cancelled script to end.


class Debugger:
    """`launches` are the programs in flight, by cluster; `launch` is the one in focus.

    `place` is the current instruction: the next of the list in focus or, if `has_run`, the one that
    stopped the run by what it did. `chosen` is what `focus` asked for, which steps keep to.
    """

    def __init__(self, target: Target, debuggee: Debuggee) -> None:
        self.target, self._debuggee = target, debuggee
        self.source_folders = [Path(), target.folder]  # Where kernels' source is looked for.
        self.breakpoints: dict[int, Breakpoint] = {}
        self._numbers = count(1)
        self.launches: dict[int, Launch] = {}
        self.launch: Launch | None = None
        self.place: Place | None = None
        self.is_running = self.is_interrupted = self.has_found_value = self._has_nan = False
        self.chosen = Scope()
        # By cluster and the id of the shared weights, which are kept so that the id stays theirs.
        self._own_weights: dict[tuple[int, int], tuple[Array, Array]] = {}

    @property
    def has_run(self) -> bool:
        return self.launch is not None and self.launch.is_after and self.place is self.launch.last

    @property
    def npc(self) -> int | None:
        """The NPC whose L1 and IM commands refer to."""
        npc = self.place.owner.npc if self.place else None
        return self.chosen.npc if npc is None else npc

    def stopped(self, cluster: int | None = None) -> Launch:
        """The program on that cluster, or else the one in focus."""
        if self.launch is None:
            advice = "`step` goes to the next" if self.is_running else "use `run` or `start`"
            raise InputError(f"no program is on the card; {advice}")
        if cluster is None:
            return self.launch
        self.admit()
        if cluster not in self.launches:
            raise InputError(
                f"cluster {cluster} runs no program now; to stop when it does, "
                f"end a `break` with `cluster {cluster}`"
            )
        return self.launches[cluster]

    def add(self, breakpoint: Breakpoint) -> int:
        self.check(breakpoint.scope)
        self.breakpoints[number := next(self._numbers)] = breakpoint
        return number

    def check(self, scope: Scope) -> None:
        held = {int(each.id): each.spec for each in held_clusters(os.environ)}
        if scope.cluster is not None and scope.cluster not in held:
            visible = ", ".join(map(str, held))
            raise InputError(f"there is no cluster {scope.cluster}; this process has {visible}")
        npcs = max(spec.npcs_per_cluster for spec in held.values())
        if scope.npc is not None and scope.npc >= npcs:
            raise InputError(f"there is no NPC {scope.npc}; a cluster has 0 to {npcs - 1}")

    def focus(self, scope: Scope) -> None:
        self.check(scope)
        if self.launch:
            launch = self.launch = self.stopped(scope.cluster)
            places = [launch.last] if launch.last and launch.is_after else []
            places += launch.stepper.waiting.values()
            self.place = next((x for x in places if scope.npc in (None, x.owner.npc)), None)
        self.chosen = scope

    def own_weights(self, launch: Launch) -> None:
        """Copy the weights before a write: other clusters and sessions share the original."""
        shared = launch.request.memory.weights
        if (key := (launch.cluster, id(shared))) not in self._own_weights:
            self._own_weights[key] = shared, (own := allocate(len(shared)))
            own[...] = shared
            launch.use_weights(own)

    def start(self) -> None:
        if not self.kill():
            raise InputError("the last run has not ended: the script goes on without the card")
        for each in self.breakpoints.values():
            each.hits, each.fused_into = 0, None
        self._own_weights.clear()
        self.is_running, self._has_nan, cluster = True, False, self.chosen.cluster
        self._debuggee.start(lambda: self.target.run(cluster))

    def kill(self) -> bool:
        """Cancel its programs, and say whether the debuggee has ended."""
        self._debuggee.cancel()
        for launch in list(self.launches.values()):
            self._finish(launch, LaunchResult(Status.CANCELLED))
        self.is_running = False
        return self._debuggee.wait(_ENDING_S)

    def resume(self, until: _Until | None = None, to_end_of: Launch | None = None) -> str | None:
        """Run, and give the reason for stopping: empty if it is `until`, and None at the end."""
        if not self.is_running:
            raise InputError("nothing is running; use `run` or `start`")
        if until and self.launch and self.place and not self.has_run:
            self.launch.stops.add(str(self.place))
            if not self.launch.outcome and (reason := self._execute(self.launch, self.place)):
                return reason
        while launch := self._next_launch():
            place = self._next_place(launch)
            reason = self._reason_before(launch, place)
            if reason or (until and self.chosen.holds(launch, place) and until(launch, place)):
                launch.stops.add(str(place))
                return self._stop(launch, place, reason)
            if reason := self._execute(launch, place):
                return reason
            if launch is to_end_of and launch.outcome:
                launch.is_after = True
                return self._stop(launch, place, "The program has run its last instruction.")
        if self.is_interrupted:
            return INTERRUPTED
        self.is_running = False
        if self._debuggee.failure:
            raise self._debuggee.failure
        return None

    def step(self, count: int, by_line: bool = False, by_node: bool = False) -> str | None:
        """As `resume`, for so many instructions, lines or nodes. A breakpoint ends the steps."""
        for _ in range(count):
            if (reason := self.resume(self._next_stop(by_line, by_node))) != "":
                return reason
        return ""

    def _next_stop(self, by_line: bool, by_node: bool) -> _Until:
        here, npc = self.place, self.chosen.npc
        if by_line and here and source_of(here.instruction.origin):
            line = self.launch, here.owner.name, here.instruction.origin
            return lambda launch, at: (launch, at.owner.name, at.instruction.origin) != line
        return lambda launch, at: not by_node or launch.begins(at, npc) is not None

    def admit(self, wait: bool = False) -> None:
        """Take the programs that have been launched since the last call."""
        for request in self._debuggee.requests(wait):
            launch = self.launches[request.cluster] = Launch(request)
            if found := self._own_weights.get((launch.cluster, id(request.memory.weights))):
                launch.use_weights(found[1])

    def _next_launch(self) -> Launch | None:
        """A launch with an instruction to run. None if the debuggee ends, or on Ctrl-C."""
        while True:
            if self.launch is None:
                self.admit(wait=not self.launches)
                if self.launches:
                    first = min(self.launches, key=lambda n: (n != self.chosen.cluster, n))
                    self.launch = self.launches[first]
                elif self.is_interrupted or self._debuggee.has_ended:
                    return None
            elif outcome := self.launch.outcome:
                self._finish(self.launch, outcome)
            else:
                return self.launch

    def _next_place(self, launch: Launch) -> Place:
        """A list runs to its barrier before another starts, and the chosen NPC's goes first."""
        waiting, last = launch.stepper.waiting, launch.last
        first = next(iter(waiting.values()))
        begun = waiting.get(last.owner.name) if last and last.phase == first.phase else None
        return waiting.get(f"npc{self.chosen.npc}") or begun or first

    def _finish(self, launch: Launch, outcome: LaunchResult) -> None:
        del self.launches[launch.cluster]
        self.launch = self.place = None
        launch.request.outcome.set_result(outcome)

    def _armed(self, launch: Launch, place: Place) -> list[tuple[int, Breakpoint]]:
        numbered = self.breakpoints.items()
        return [(n, x) for n, x in numbered if x.is_enabled and x.scope.holds(launch, place)]

    def _reason_before(self, launch: Launch, place: Place) -> str:
        reasons = [
            self._hit(number, str(each))
            for number, each in self._armed(launch, place)
            if each.stops_before(launch, place, self.target) and str(place) not in launch.stops
        ]
        return _lines(*reasons, INTERRUPTED if self.is_interrupted else "")

    def _execute(self, launch: Launch, place: Place) -> str:
        """Run one instruction, and give the reason for stopping after it, if there is one."""
        armed = self._armed(launch, place)
        checks = [(n, x, x.watch(launch, place, not self._has_nan)) for n, x in armed]
        launch.step(place)
        reasons = []
        for number, each, check in checks:
            if check and (text := check()):
                self._has_nan |= each.kind == "nan"
                self.has_found_value |= each.kind is not None
                reasons.append(self._hit(number, text))
        if (ending := launch.ending) and ending.status is Status.BAD_INDEX:
            allowed = f"{ending.allowed.start} to {ending.allowed.stop - 1}"
            reasons.append(f"Index {ending.index} is not in {allowed}, which ends the program.")
        launch.is_after = any(reasons)
        return self._stop(launch, place, _lines(*reasons)) if launch.is_after else ""

    def _hit(self, number: int, text: str) -> str:
        breakpoint = self.breakpoints[number]
        breakpoint.hits += 1
        if breakpoint.hits_to_ignore:
            breakpoint.hits_to_ignore -= 1
            return ""
        if breakpoint.is_temporary:
            del self.breakpoints[number]
        return f"Breakpoint {number}, {text}"

    def _stop(self, launch: Launch, place: Place, reason: str) -> str:
        """The focus follows a stop elsewhere, as gdb's current thread does."""
        self.place = place
        cluster, npc = self.chosen
        self.chosen = Scope(
            None if cluster is None else launch.cluster, None if npc is None else self.npc
        )
        return reason


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
