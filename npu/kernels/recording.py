"""Collects the statements of a custom kernel while its function is traced."""

from collections import Counter
from dataclasses import dataclass, field

from npu.compiler.ir.custom_form import Allocation, Argument, Line, Statement, View
from npu.isa.origins import Source
from npu.kernels.lines import here, kernel_error


@dataclass(frozen=True)
class Printed:
    """A call of `k.print`. A part is text, or the position of a tile among the hidden outputs."""

    phase: int
    npc: int
    parts: tuple[str | int, ...]


@dataclass
class SharedRecording:
    """What the NPCs' recordings share. Without `prints`, printing does nothing."""

    prints: list[Printed] | None
    files: dict[str, int] = field(default_factory=dict)
    shared: list[Allocation] = field(default_factory=list)
    named: list[int] = field(default_factory=list)  # Those of `shared` that the kernel asked for.
    # The outputs that `k.print` adds, each with its staging buffer in LLB.
    hidden: list[tuple[Argument, View]] = field(default_factory=list)

    def line(self, source: Source) -> Line:
        return self.files.setdefault(source.path, len(self.files)), source.line


class Recording:
    """One NPC's trace. `blocks` has the statements of the function, and of each open loop."""

    def __init__(self, common: SharedRecording, npc: int) -> None:
        self.common, self.npc = common, npc
        self.own: list[Allocation] = []
        self.blocks: list[list[Statement]] = [[]]
        self.writes: Counter[tuple[str, int]] = Counter()
        self.barriers = 0
        self.is_skipping = False
        self.is_over = False

    def line(self) -> Line:
        return self.common.line(here())

    def add(self, statement: Statement, target: View | None = None) -> None:
        if self.is_over:
            raise kernel_error(
                "this belongs to an NPC whose trace has ended; do not reuse its tiles"
            )
        if target:
            self.writes[target.owner, target.number] += 1
        if not self.is_skipping:
            self.blocks[-1].append(statement)
