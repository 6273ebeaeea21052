"""Builds what depends on a run's data: lengths, branches and loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import NamedTuple

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.control import (
    Branch,
    Draw,
    Loop,
    Measure,
    Parameter,
    Refusal,
    Result,
    certain_operands,
)
from npu.compiler.ir.folding import known_value
from npu.compiler.ir.graph import Graph, Node, Op, in_order
from npu.compiler.ir.primitives import Concat, Reshape, View
from npu.errors import ModelError, quoted
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType

# No operator takes more lengths than a few for each axis, but for the parts of a split.
_MAX_MEASURED = 1024
# The parts of a shape are followed by recursion.
_MAX_ASSEMBLED_DEPTH = 32
# One node can be thousands of primitives.
MAX_PRIMITIVES = 2_000_000
# A loop whose lengths change is read twice, so its work doubles with each such loop around it.
MAX_REREADINGS = 1024


@dataclass
class GraphState:
    """What the builders of one graph share."""

    definitions: dict[str, Node] = field(default_factory=dict)
    measured: dict[tuple[Node, bool], Node] = field(default_factory=dict)
    names: dict[Dim, Dim] = field(default_factory=dict)  # Of unwieldy formulas.
    ages: dict[Node | str, int] = field(default_factory=dict)  # Of computed nodes, and of symbols.
    # A result of each branch or loop that can reject a run, in the regions being built.
    checks: list[Node] = field(default_factory=list)
    primitives: int = 0
    rereadings: int = 0
    _numbers: "count[int]" = field(default_factory=count)

    def now(self) -> int:
        return next(self._numbers)

    def new_symbol(self, signed: bool = False) -> str:
        name = dims.private_name(age := self.now(), signed)
        self.ages[name] = age
        return name

    def graph(self, inputs: Sequence[Node], outputs: Mapping[str, Node]) -> Graph:
        """With only the definitions that its outputs need."""
        every = Graph(tuple(inputs), outputs, self.definitions)
        needed = set(in_order(outputs.values(), lambda x: (*x.inputs, *every.definitions_for(x))))
        kept = {name: node for name, node in self.definitions.items() if node in needed}
        return Graph(tuple(inputs), outputs, kept)


class Iteration(NamedTuple):
    """What a loop's body gives. Without `goes_on`, only the limit ends the loop."""

    state: Sequence[Node]
    collected: Sequence[Node] = ()
    goes_on: Node | None = None


# (the trip's number, the state, an item of each scanned tensor)
Body = Callable[[Node, Sequence[Node], Sequence[Node]], Iteration]
Arm = Callable[[], Sequence[Node]]
# Given both arms' results, it changes them in place so that their ranks agree.
Reconcile = Callable[[list[Node], list[Node]], None]


class FlowBuilder(Builder):
    def __init__(self, origin: str, state: GraphState) -> None:
        super().__init__(origin)
        self._state = state

    def emit(self, op: Op, *inputs: Node) -> Node:
        self._state.primitives += 1
        if self._state.primitives > MAX_PRIMITIVES:  # A ValueError would only fail an arm.
            raise ModelError(
                f"the model takes over {MAX_PRIMITIVES} primitives; export it in parts"
            )
        node = super().emit(op, *inputs)
        if node.inputs or isinstance(op, Draw):
            self._state.ages[node] = self._state.now()
        if isinstance(op, Measure | Parameter | Result):
            self._state.definitions.update(dict.fromkeys(op.symbols, node))
        if node.inputs and any(map(dims.is_unwieldy, node.shape)):
            return self.emit(Reshape(tuple(map(self._shortened, node.shape))), node)
        return node

    def _shortened(self, size: Dim) -> Dim:
        if not dims.is_unwieldy(size):
            return size
        if size not in self._state.names:
            (self._state.names[size],) = self._measure(self.sizes([size]), 1, signed=False)
        return self._state.names[size]

    def _measure(self, x: Node, count: int, signed: bool) -> list[Dim]:
        names = tuple(self._state.new_symbol(signed) for _ in range(count))
        self.emit(Measure(names), self.reshape(x, (count,)))
        return [dims.symbol(name) for name in names]

    def unique_name(self) -> str:
        """For a primitive that must never be merged with one like it."""
        return str(self._state.now())

    def dims(self, x: Node, role: str) -> list[Dim]:
        """The integers in `x`. Those that depend on data become symbols, which may be negative."""
        return self._as_dims(x, role, signed=True)

    def lengths(self, x: Node, role: str) -> list[Dim]:
        """As `dims`, but a run in which data makes one negative fails."""
        return self._as_dims(x, role, signed=False)

    def _as_dims(self, x: Node, role: str, signed: bool) -> list[Dim]:
        size = dims.product(x.shape)
        if x.dtype.kind == "f":
            raise ValueError(f"{role} must be integers, not {x.type}")
        if not isinstance(size, int) or (size > _MAX_MEASURED and known_value(x) is None):
            raise ValueError(f"{role} must be a fixed and small number of integers, not {x.type}")
        value = known_value(self._measured(self.cast(x, DType.INT64), signed))
        if value is None:
            raise ValueError(f"{role} cannot be worked out within the limit on constant folding")
        return list(value.ravel().tolist())

    def _measured(self, x: Node, signed: bool, depth: int = 0) -> Node:
        """A node whose value is known. The known parts of a shape that is put together stay so."""
        if known_value(x) is not None:
            return x
        size = dims.product(x.shape)
        assert isinstance(size, int)
        if found := self._state.measured.get((x, signed)):
            return found
        whole = [dims.product(each.shape) for each in x.inputs]
        is_assembled = isinstance(x.op, Concat | View) and depth < _MAX_ASSEMBLED_DEPTH
        if is_assembled and all(isinstance(n, int) and n <= size for n in whole):
            found = self.emit(x.op, *(self._measured(each, signed, depth + 1) for each in x.inputs))
        else:
            found = self.reshape(self.sizes(self._measure(x, size, signed)), x.shape)
        self._state.measured[x, signed] = found
        return found

    def branch(
        self, condition: Node, if_true: Arm, if_false: Arm, reconcile: Reconcile | None = None
    ) -> list[Node]:
        """An arm that cannot be built, or gives other ranks than the first, fails when it is taken.

        Exporters write a squeeze that they are unsure of in that way, and the first arm is the one.
        """
        condition = self.reshape(condition, ())
        if condition.data is not None:
            return list(if_true() if condition.data else if_false())
        start, earlier_checks = self._state.now(), len(self._state.checks)
        arms = [self._attempt(arm) for arm in (if_true, if_false)]
        built = [arm for arm in arms if not isinstance(arm, ValueError)]
        if not built:
            raise ValueError(str(arms[0]))
        if reconcile and len(built) == len(arms):
            reconcile(*built)
        first, second = (self._like(built[0], arm) for arm in arms)
        source = self.emit(
            Branch(len(first)), condition, *first, *second, *self._captured(first + second, start)
        )
        results = []
        for position, pair in enumerate(zip(first, second, strict=True)):
            live = [each for each in pair if not isinstance(each.op, Refusal)]
            shapes = zip(*(each.shape for each in live), strict=True)
            shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes]
            results.append(self._result(source, position, live[0].dtype, shape, start))
        refuses = any(isinstance(each.op, Refusal) for each in first + second)
        self._record_check(results, earlier_checks, refuses)
        return results

    def _attempt(self, arm: Arm) -> list[Node] | ValueError:
        start = self._state.now()
        try:
            return self.after_checks(arm(), start)
        except ValueError as error:
            return error

    def _record_check(self, results: list[Node], earlier_checks: int, refuses: bool) -> None:
        """A branch or a loop takes the place of the checks inside it."""
        checks = self._state.checks
        if refuses or len(checks) > earlier_checks:
            checks[earlier_checks:] = results[:1]

    def after_checks(self, outputs: Sequence[Node], start: int = 0) -> list[Node]:
        """`outputs`, made to depend on every check that was built since `start`.

        A branch's results have the ranks and lengths of the arm that does not refuse. Constant
        folding uses those without using the results, which could leave the check as dead code.
        """
        ages = self._state.ages
        checks = list(takewhile(lambda x: ages[x] >= start, reversed(self._state.checks)))
        if not (checks and outputs):
            return list(outputs)
        definitions = Graph((), {}, self._state.definitions)

        def needs(node: Node) -> list[Node]:
            if ages.get(node, start) < start:
                return []
            return [*certain_operands(node.op, node.inputs), *definitions.definitions_for(node)]

        reached = set(in_order(outputs, needs))
        if not (dead := [each for each in checks if each.inputs[0] not in reached]):
            return list(outputs)
        first, now = outputs[0], self._state.now()
        always = self.constant(True, DType.BOOL)
        source = self.emit(Branch(1), always, first, first, *self._captured([first], now), *dead)
        return [self._result(source, 0, first.dtype, first.shape, now), *outputs[1:]]

    def _like(self, model: list[Node], arm: list[Node] | ValueError) -> list[Node]:
        if isinstance(arm, ValueError):
            problem = str(arm)
        elif [x.rank for x in arm] == [x.rank for x in model]:
            return arm
        else:
            problem = f"it gives {_listed(arm)}, and the other {_listed(model)}"
        reason = f"these inputs take a branch that cannot be compiled: {problem}"
        return [self.emit(Refusal(reason, x.dtype, (0,) * x.rank)) for x in model]

    def loop(
        self,
        limit: Node,
        initial: Sequence[Node],
        body: Body,
        scanned: Sequence[Node] = (),
        starts: Node | None = None,
    ) -> tuple[list[Node], list[Node]]:
        """The last state, and the stack of each collected tensor. `body` may be called again."""
        start, always = self._state.now(), self.constant(True, DType.BOOL)
        limit = self.reshape(limit, ())
        initial = [self.reshape(starts or always, ()), *initial]
        # A length is kept if a trip keeps it. If not it gets a symbol, which may unsettle others.
        shapes: list[list[Dim | None]] = [list(each.shape) for each in initial]
        earlier_checks = len(self._state.checks)
        while True:
            del self._state.checks[earlier_checks:]
            number = self._parameter(DType.INT64, ())
            state = [self._parameter(x.dtype, s) for x, s in zip(initial, shapes, strict=True)]
            items = [self._parameter(each.dtype, each.shape[1:]) for each in scanned]
            trip = body(number, state[1:], items)
            following = [self.reshape(trip.goes_on or always, ()), *trip.state]
            if (kept := _kept_lengths(shapes, following)) == shapes:
                break
            shapes = kept
            self._state.rereadings += 1
            if self._state.rereadings > MAX_REREADINGS:
                raise ModelError(
                    f"node {quoted(self.origin)}: the loops' lengths have not settled "
                    f"after {MAX_REREADINGS} readings of their bodies; nest them less deeply"
                )
        ends = self.after_checks([*following, *trip.collected], start)
        following = ends[: len(following)]
        source = self.emit(
            Loop(len(state), len(items), len(trip.collected)),
            *(limit, number, *initial, *state, *following, *scanned, *items, *trip.collected),
            *self._captured([*following, *trip.collected], start),
        )
        counted = known_value(limit)
        never_ends = all(x.data is not None and x.data for x in (initial[0], following[0]))
        trips = dims.maximum(counted.item(), 0) if counted is not None and never_ends else None
        types = [(x.dtype, shape) for x, shape in zip(initial, shapes, strict=True)]
        types += [(x.dtype, [trips, *x.shape]) for x in trip.collected]
        results = [self._result(source, n, *each, start) for n, each in enumerate(types)]
        self._record_check(results, earlier_checks, refuses=False)
        return results[1 : len(state)], results[len(state) :]

    def _parameter(self, dtype: DType, shape: Sequence[Dim | None]) -> Node:
        return self.emit(Parameter(self.unique_name(), dtype, *self._completed(shape)))

    def _result(
        self, source: Node, position: int, dtype: DType, shape: Sequence[Dim | None], start: int
    ) -> Node:
        """Symbols that were made since `start` mean nothing outside the arm or the body."""

        def outlives(size: Dim) -> bool:
            return all(self._state.ages.get(name, -1) < start for name in dims.symbols(size))

        shape = [size if size is not None and outlives(size) else None for size in shape]
        return self.emit(Result(position, dtype, *self._completed(shape)), source)

    def _completed(self, shape: Sequence[Dim | None]) -> tuple[Dims, tuple[str, ...]]:
        """The shape with a new symbol for each None, and those symbols."""
        names = {n: self._state.new_symbol() for n, size in enumerate(shape) if size is None}
        sizes = (dims.symbol(names[n]) if size is None else size for n, size in enumerate(shape))
        return tuple(sizes), tuple(names.values())

    def _captured(self, outputs: Sequence[Node], start: int) -> list[Node]:
        def is_outer(node: Node) -> bool:
            return self._state.ages.get(node, start) < start

        return list(filter(is_outer, in_order(outputs, lambda x: () if is_outer(x) else x.inputs)))


def _kept_lengths(
    shapes: Sequence[Sequence[Dim | None]], following: Sequence[Node]
) -> list[list[Dim | None]]:
    if [len(shape) for shape in shapes] != [each.rank for each in following]:
        raise ValueError(f"its state must keep its ranks, but becomes {_listed(following[1:])}")
    return [
        [size if size == new else None for size, new in zip(shape, node.shape, strict=True)]
        for shape, node in zip(shapes, following, strict=True)
    ]


def _listed(nodes: Sequence[Node]) -> str:
    return ", ".join(str(each.type) for each in nodes)
