"""Chooses each tensor's memory scope, L1, LLB or DDR, for the least traffic that fits.

It is a beam search through the tasks. Few large tensors are live at once, so the states, which are
their scopes, are few too, and the result is nearly always the optimum.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

from npu.hardware.spec import CardSpec
from npu.isa.tile import Space

_BEAM_WIDTH = 48
# A tensor under this fraction of LLB would only crowd the beam. It takes what room is left.
_SMALL = 1 / 128


class Request(NamedTuple):
    """A tensor that wants memory."""

    size_bytes: int
    share_bytes: int  # What it takes of each L1, or zero if it cannot be distributed.
    uses: tuple[int, ...]  # The tasks that touch it, in order.
    moved_bytes: int  # What they read and write of it.
    overwrites: int | None = None  # The request whose place it could take, at that one's last use.

    @property
    def live_range(self) -> range:
        return range(self.uses[0], self.uses[-1] + 1)

    def bytes_in(self, scope: Space) -> int:
        return self.share_bytes if scope is Space.L1 else self.size_bytes


class Room(NamedTuple):
    """The addresses for tensors during one task."""

    l1: range
    llb: range
    spare_bytes: int = 0  # More of LLB, if the task touches no tensor in DDR, and so stages none.

    @property
    def all_llb(self) -> range:
        return range(self.llb.start, self.llb.stop + self.spare_bytes)


def traffic_cycles(size_bytes: float, scope: Space, spec: CardSpec) -> float:
    """The cycles that the links need to bring this many bytes from that memory to L1, or back."""
    in_llb = 0 if scope is Space.L1 else size_bytes / spec.llb_bytes_per_cycle
    return in_llb + (size_bytes / spec.ddr_bytes_per_cycle if scope is Space.DDR else 0)


_State = tuple[tuple[int, Space], ...]  # The live tensors that are on the chip, and their scopes.
_Path = tuple[int, Space, "_Path"] | None  # The choices so far, the latest first.
_Beam = dict[_State, tuple[float, _Path]]


def choose_scopes(
    requests: Sequence[Request], rooms: Sequence[Room], spec: CardSpec
) -> list[Space | None]:
    """None is for a small tensor."""
    used: list[dict[int, Request]] = [{} for _ in rooms]
    small_changes = [0] * (len(rooms) + 1)
    for number, request in enumerate(requests):
        if request.size_bytes >= _SMALL * spec.llb_bytes:
            for time in request.uses:
                used[time][number] = request
        else:
            small_changes[request.live_range.start] += request.size_bytes
            small_changes[request.live_range.stop] -= request.size_bytes

    beam: _Beam = {(): (0, None)}
    for time, (room, small_bytes) in enumerate(zip(rooms, accumulate(small_changes), strict=False)):
        born = {number: x for number, x in used[time].items() if x.uses[0] == time}
        for number, request in born.items():
            beam = dict(_extended(beam, number, request, spec))
        fits = partial(_fits, requests, room, small_bytes, used[time], born)
        dying = {number for number, x in used[time].items() if x.uses[-1] == time}
        # The state with nothing on the chip always stays, as the one that is sure to fit later.
        ranked = (each for each in sorted(beam.items(), key=lambda x: x[1][0]) if fits(each[0]))
        kept, beam = [*islice(ranked, _BEAM_WIDTH), ((), beam[()])], {}
        for state, best in kept:
            beam.setdefault(tuple(x for x in state if x[0] not in dying), best)

    scopes: list[Space | None] = [None] * len(requests)
    _, path = beam[()]
    while path:
        number, scopes[number], path = path
    return scopes


def _extended(
    beam: _Beam, number: int, request: Request, spec: CardSpec
) -> Iterator[tuple[_State, tuple[float, _Path]]]:
    for scope in (Space.L1, Space.LLB, Space.DDR):
        if request.bytes_in(scope):
            added = traffic_cycles(request.moved_bytes, scope, spec)
            member = () if scope is Space.DDR else ((number, scope),)
            for state, (cycles, path) in beam.items():
                yield state + member, (cycles + added, (number, scope, path))


def _fits(
    requests: Sequence[Request],
    room: Room,
    small_bytes: int,
    used: dict[int, Request],
    born: dict[int, Request],
    state: _State,
) -> bool:
    taken, on_chip = {Space.L1: 0, Space.LLB: 0}, 0
    for number, scope in state:
        on_chip += number in used
        if number not in born or (born[number].overwrites, scope) not in state:
            taken[scope] += requests[number].bytes_in(scope)
    llb_bytes = len(room.all_llb if on_chip == len(used) else room.llb) - small_bytes
    return taken[Space.L1] <= len(room.l1) and taken[Space.LLB] <= max(llb_bytes, 0)
