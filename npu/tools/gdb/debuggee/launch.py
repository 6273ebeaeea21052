"""The debugger's state for one launch of a program on an NPC cluster."""

from dataclasses import replace

from npu.emulator.reference import Place, Stepper
from npu.isa.dtypes import Array
from npu.isa.instructions import Matmul, Vector
from npu.isa.origins import node_of, source_of
from npu.isa.status import LaunchResult
from npu.isa.tile import Tile
from npu.tools.gdb.debuggee.thread import Request


class Launch:
    """`ending` is set by an instruction that ends the launch, which lasts until it is resumed.

    `last` is the instruction that ran last, and `is_after` whether the debugger stopped for it.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.program, self.cluster = request, request.program, request.cluster
        self.stepper = Stepper(request.program, request.memory)
        self.ending: LaunchResult | None = None
        self.last: Place | None = None
        self.is_after = False
        self.stops: set[str] = set()  # The places that the debugger has stopped before.
        self.nodes = {node_of(each.origin) for each in self.program.instructions()}
        self._computing = {
            node_of(each.origin)
            for each in self.program.instructions()
            if isinstance(each, Matmul | Vector) and not source_of(each.origin)
        }
        self._begun: set[tuple[str, int | None]] = set()

    @property
    def outcome(self) -> LaunchResult | None:
        """How the launch ends, if no more instructions may run."""
        if status := self.request.word.status:
            return LaunchResult(status)
        return self.ending or (None if self.stepper.waiting else LaunchResult())

    def step(self, place: Place) -> None:
        if node := self.begins(place, place.owner.npc):
            self._begun.update([(node, None), (node, place.owner.npc)])
        self.ending, self.last = self.stepper.step(place.owner.name), place
        self.is_after = False

    def begins(self, place: Place, npc: int | None = None) -> str | None:
        """The node whose work, or whose work on that NPC, starts with this instruction.

        The compiler's copies count only for a node that has nothing else, since it prefetches
        weights many nodes ahead.
        """
        node = node_of(place.instruction.origin)
        works = isinstance(place.instruction, Matmul | Vector) or node not in self._computing
        return node if works and (node, npc) not in self._begun else None

    def array(self, tile: Tile, npc: int | None) -> Array:
        return tile.array(self.stepper.memory.of(tile.space, npc))

    def use_weights(self, weights: Array) -> None:
        self.stepper.memory = replace(self.stepper.memory, weights=weights)
