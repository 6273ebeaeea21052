"""Unrolls one call of a custom kernel into phases, at known lengths and addresses."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from npu.compiler.custom.engines import LoweredStatement, computing, moving, multiplying
from npu.compiler.custom.hazards import Initialisation, IssueQueue, check_races
from npu.compiler.custom.rows import check_rows
from npu.compiler.custom.tiles import Allocator, MisuseError, Operand, Storage, operand_of
from npu.compiler.ir import custom_form as form
from npu.compiler.ir.custom_form import Definition, Length, Line, Statement, View
from npu.compiler.ir.custom_primitive import as_dim
from npu.errors import KernelError, quoted
from npu.isa import dims
from npu.isa.instructions import Copy, Instruction
from npu.isa.origins import Source, origin_of
from npu.isa.program import DMA_IN, DMA_OUT, InstructionList, Phase, Program
from npu.isa.schedule import Occupancy
from npu.isa.tile import Space, Tile
from npu.isa.verification.verifier import check_instruction

# A budget of statements, trips, view operations and terms, so that no file can stall the host.
MAX_EFFORT = 5_000_000
_FORMULA_CHARACTERS_PER_EFFORT = 32
_SAMPLED_TRIPS = 64


def expand(
    kernel: Definition, node: str, sizes: Mapping[str, int], tiles: Sequence[Tile], frame: Program
) -> list[Phase]:
    """`tiles` are its arguments, in the memories of `frame`. Raises KernelError."""
    expansion = _Expansion(kernel, node, sizes, frame)
    try:
        return expansion.phases(tiles)
    except MisuseError as error:
        given = ", ".join(f"{name}={size}" for name, size in sizes.items() if name[0] != "_")
        facts = [f"kernel {quoted(kernel.name)}"]
        facts += [f"node {quoted(node)}"] * (node != kernel.name) + [given] * bool(given)
        facts += [f"NPC {expansion.npc}"] * (expansion.npc is not None)
        place = expansion.place(error.line)
        raise KernelError(f"{place}: {error.problem} ({', '.join(facts)})") from None


class _Expansion:
    def __init__(
        self, kernel: Definition, node: str, sizes: Mapping[str, int], frame: Program
    ) -> None:
        self._kernel, self._node, self._spec = kernel, node, frame.spec
        self._memory_sizes = {space: frame.size_of(space) for space in Space}
        self._sizes = dict(sizes)
        self._formulas: dict[str, tuple[dims.Dim, int]] = {}
        self._values: dict[str, int] = {}  # Of formulas, since the latest trip began.
        self._effort = 0
        self._loop_lines = [  # Each NPC's outermost.
            {each.line for each in body.statements if isinstance(each, form.Repeat)}
            for body in kernel.bodies
        ]
        self._line = kernel.line
        self._storages: dict[form.Owner, list[Storage]] = {}
        self._own = Allocator(frame.spec, None)
        self._by_phase: list[list[IssueQueue]] = []  # This NPC's three queues in each phase.
        self._barriers: list[Line] = []
        self.npc: int | None = None

    def place(self, line: Line) -> str:
        return str(Source(self._kernel.files[line[0]], line[1]))

    def phases(self, tiles: Sequence[Tile]) -> list[Phase]:
        kernel, llb = self._kernel, Allocator(self._spec, None)
        if len(kernel.bodies) > (npcs := self._spec.npcs_per_cluster):
            problem = f"it is for {len(kernel.bodies)} NPCs, and this card's clusters have {npcs}"
            raise MisuseError(kernel.line, f"{problem}; give the kernel `npcs={npcs}`")
        # A part of a split model is charged for its own weights, but addresses the whole block.
        ends = (tile.extent[1] for tile in tiles if tile.space is Space.WEIGHTS)
        self._memory_sizes[Space.WEIGHTS] = max(ends, default=0)
        self._storages["arguments"] = [
            Storage(quoted(each.name), tile, None, number < kernel.input_count)
            for number, (each, tile) in enumerate(zip(kernel.arguments, tiles, strict=True))
        ]
        self._storages["shared"] = [llb.storage(each, self._evaluate) for each in kernel.shared]
        by_npc, barriers, l1_bytes = [], [], 0
        for self.npc, body in enumerate(kernel.bodies):
            self._own, self._by_phase, self._barriers = Allocator(self._spec, self.npc), [], []
            self._storages["own"] = [self._own.storage(each, self._evaluate) for each in body.own]
            self._next_phase(self.npc)
            self._unroll(body.statements, self.npc)
            by_npc.append(self._by_phase)
            barriers.append(self._barriers)
            l1_bytes = max(l1_bytes, self._own.used[Space.L1])
        self.npc = None
        _check_barriers(barriers)
        by_phase = [
            [x for own in each for x in own if x.statements] for each in zip(*by_npc, strict=True)
        ]
        self._check_hazards(by_phase)
        statements = [x for queues in by_phase for queue in queues for x in queue.statements]
        check_rows(kernel, self._sizes, self._storages["arguments"], statements)
        occupancy = Occupancy(self._memory_sizes[Space.DDR], llb.used[Space.LLB], l1_bytes)
        return [_phase(queues, len(by_npc), occupancy) for queues in by_phase if queues]

    def _check_hazards(self, by_phase: Sequence[Sequence[IssueQueue]]) -> None:
        written = Initialisation()
        for queues in by_phase:
            check_races(queues, self.place)
            for queue in queues:
                self.npc = queue.npc
                for lowered in queue.statements:
                    written.follow(lowered)
            self.npc = None
        for storage in self._storages["arguments"][self._kernel.input_count :]:
            if (index := written.first_gap(Operand(storage, storage.tile))) is not None:
                problem = f"nothing writes element {index} of the output {storage.name}"
                raise MisuseError(self._kernel.line, problem)

    def _spend(self, effort: int, foreseen: int = 0) -> None:
        self._effort += effort
        if self._effort + foreseen > MAX_EFFORT:
            raise MisuseError(self._line, "the program would be too long; use larger tiles")

    def _evaluate(self, length: Length) -> int:
        if isinstance(length, int):
            return length
        if length in self._values:
            self._spend(1)
            return self._values[length]
        if length not in self._formulas:  # Short text can multiply out to many terms.
            dim = as_dim(length)
            self._formulas[length] = dim, 1 + len(repr(dim)) // _FORMULA_CHARACTERS_PER_EFFORT
        dim, effort = self._formulas[length]
        self._spend(effort)
        try:
            value = dims.evaluate(dim, self._sizes)
        except ValueError as error:
            raise MisuseError(self._line, str(error)) from None
        if abs(value) >> 63:
            raise MisuseError(self._line, "a length is too large")
        self._values[length] = value
        return value

    def _operand(self, view: View) -> Operand:
        self._spend(1 + len(view.steps))
        return operand_of(view, self._storages[view.owner], self._evaluate)

    def _next_phase(self, npc: int) -> None:
        self._by_phase.append([IssueQueue(npc, dma, []) for dma in (DMA_IN, DMA_OUT, None)])

    def _unroll(self, statements: Sequence[Statement], npc: int) -> None:
        for statement in statements:
            self._line = statement.line
            self._spend(1)
            match statement:
                case form.Barrier(line):
                    self._spend(8)
                    self._barriers.append(line)
                    self._next_phase(npc)
                case form.Repeat():
                    self._repeat(statement, npc)
                case form.Require(line, condition, message):
                    if not self._evaluate(condition):
                        raise MisuseError(line, quoted(message)[1:-1])
                case _:
                    try:
                        self._add(self._lower(statement), npc)
                    except (ValueError, OverflowError) as error:
                        raise MisuseError(statement.line, str(error)) from None

    def _repeat(self, loop: form.Repeat, npc: int) -> None:
        """Unroll a loop. It is refused early if even its cheapest trips would exceed the budget."""
        self._spend(trips := max(self._evaluate(loop.count), 0))
        alike = sum(loop.line in lines for lines in self._loop_lines[npc + 1 :])
        cheapest = MAX_EFFORT
        for trip in range(trips):
            self._sizes[loop.symbol], before = trip, self._effort
            self._values.clear()
            self._unroll(loop.body, npc)
            cheapest = min(cheapest, self._effort - before)
            if trip == _SAMPLED_TRIPS:
                self._line = loop.line
                self._spend(0, foreseen=cheapest * (trips * (1 + alike) - trip - 1))

    def _lower(self, statement: form.Move | form.Product | form.Compute) -> LoweredStatement:
        file, number = statement.line
        origin = origin_of(self._node, Source(self._kernel.files[file], number))
        target = self._operand(statement.target)
        match statement:
            case form.Move():
                return moving(statement, target, self._operand(statement.source), origin)
            case form.Product():
                left, right = self._operand(statement.left), self._operand(statement.right)
                adds = bool(self._evaluate(statement.accumulate))
                return multiplying(statement, target, left, right, adds, origin)
            case form.Compute():
                self._spend(len(statement.numbers) + len(statement.operations))
                inputs = list(map(self._operand, statement.inputs))
                return computing(statement, target, inputs, self._evaluate, self._own, origin)

    def _add(self, lowered: LoweredStatement, npc: int) -> None:
        if lowered.target.storage.is_input:
            raise ValueError(f"{lowered.target} is an input, which cannot be written")
        if not (lowered.instructions and lowered.target.tile.size):
            return
        inward, outward, own = self._by_phase[-1]
        queue = outward if lowered.target.tile.space is Space.DDR else own
        if any(each.tile.space in (Space.DDR, Space.WEIGHTS) for each in lowered.reads):
            queue = inward
        owner = InstructionList(queue.dma or "the MTE", None if queue.dma else npc, ())
        for instruction in lowered.instructions:
            check_instruction(instruction, owner, self._memory_sizes)
        queue.statements.append(lowered)


def _check_barriers(barriers: Sequence[Sequence[Line]]) -> None:
    for lines in zip_longest(*barriers):
        if None in lines:
            npc, line = next(each for each in enumerate(lines) if each[1])
            ended = lines.index(None)
            problem = f"NPC {npc} waits at this barrier for NPC {ended}, which has ended"
            raise MisuseError(line, f"{problem}; all must pass the same number of barriers")


def _phase(queues: Sequence[IssueQueue], npcs: int, occupancy: Occupancy) -> Phase:
    lists: dict[str | int, list[Instruction]] = {key: [] for key in (DMA_IN, DMA_OUT, *range(npcs))}
    broadcasts: list[tuple[Line, Copy]] = []
    for queue in queues:
        issued = [(x.line, each) for x in queue.statements for each in x.instructions]
        lists[queue.dma or queue.npc] += [each for _, each in issued]
        own = [(line, x) for line, x in issued if isinstance(x, Copy) and x.broadcast]
        broadcasts = broadcasts or own
        for ours, theirs in zip_longest(own, broadcasts) if own else ():
            if ours != theirs:
                problem = "the NPCs that take part in broadcasts must all make the same ones"
                raise MisuseError((ours or theirs)[0], f"{problem}, and NPC {queue.npc} does not")
    dma_in, dma_out, *each_npc = map(tuple, lists.values())
    return Phase(dma_in, dma_out, tuple(each_npc), occupancy=occupancy)
