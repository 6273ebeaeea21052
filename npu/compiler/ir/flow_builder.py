"""Builds control flow and data-dependent shapes.

An arm or a body is built by a callback, into the one flat graph. A logical clock stamps each node
and symbol, which tells those that are made inside the callback from those that it captures.
"""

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

# Only Split reads more than a few lengths for each axis from a tensor.
_MAX_DYNAMIC_LENGTHS = 1024
# Bounds the recursion through the concatenations and views that assemble a shape.
_MAX_SHAPE_DEPTH = 32
# One ONNX node can become thousands of primitives.
MAX_PRIMITIVES = 2_000_000
# How often a loop's body may be imported again because its state changes shape. The work doubles
# with each such loop around it.
MAX_BODY_REIMPORTS = 1024


@dataclass
class PartialGraph:
    """A graph under construction: what all its builders share."""

    definitions: dict[str, Node] = field(default_factory=dict)
    measured: dict[tuple[Node, bool], Node] = field(default_factory=dict)
    abbreviations: dict[Dim, Dim] = field(default_factory=dict)  # Symbols for long formulas.
    created_at: dict[Node | str, int] = field(default_factory=dict)  # Of nodes and symbols.
    # Run-time assertions: a result of each branch or loop that can fail a run.
    checks: list[Node] = field(default_factory=list)
    primitives: int = 0
    body_reimports: int = 0
    _numbers: "count[int]" = field(default_factory=count)

    def now(self) -> int:
        return next(self._numbers)

    def new_symbol(self, signed: bool = False) -> str:
        name = dims.private_name(time := self.now(), signed)
        self.created_at[name] = time
        return name

    def finish(self, inputs: Sequence[Node], outputs: Mapping[str, Node]) -> Graph:
        """The finished graph, with only the symbol definitions that its outputs need."""
        every = Graph(tuple(inputs), outputs, self.definitions)
        needed = set(in_order(outputs.values(), lambda x: (*x.inputs, *every.definitions_for(x))))
        kept = {name: node for name, node in self.definitions.items() if node in needed}
        return Graph(tuple(inputs), outputs, kept)


class Iteration(NamedTuple):
    """What a loop's body returns. Without `condition`, only the limit ends the loop."""

    state: Sequence[Node]
    collected: Sequence[Node] = ()
    condition: Node | None = None


# Its arguments are the iteration number, the loop-carried state and an item of each scanned tensor.
Body = Callable[[Node, Sequence[Node], Sequence[Node]], Iteration]
Arm = Callable[[], Sequence[Node]]
# Given both arms' results, it changes them in place so that their ranks agree.
Reconcile = Callable[[list[Node], list[Node]], None]


class FlowBuilder(Builder):
    def __init__(self, origin: str, graph: PartialGraph) -> None:
        super().__init__(origin)
        self._graph = graph

    def emit(self, op: Op, *inputs: Node) -> Node:
        self._graph.primitives += 1
        if self._graph.primitives > MAX_PRIMITIVES:  # A ValueError would only fail an arm.
            raise ModelError(
                f"the model takes over {MAX_PRIMITIVES} primitives; export it in parts"
            )
        node = super().emit(op, *inputs)
        if node.inputs or isinstance(op, Draw):
            self._graph.created_at[node] = self._graph.now()
        if isinstance(op, Measure | Parameter | Result):
            self._graph.definitions.update(dict.fromkeys(op.symbols, node))
        if node.inputs and any(map(dims.is_unwieldy, node.shape)):
            return self.emit(Reshape(tuple(map(self._shortened, node.shape))), node)
        return node

    def _shortened(self, size: Dim) -> Dim:
        if not dims.is_unwieldy(size):
            return size
        if size not in self._graph.abbreviations:
            (self._graph.abbreviations[size],) = self._measure(self.sizes([size]), 1, signed=False)
        return self._graph.abbreviations[size]

    def _measure(self, x: Node, count: int, signed: bool) -> list[Dim]:
        names = tuple(self._graph.new_symbol(signed) for _ in range(count))
        self.emit(Measure(names), self.reshape(x, (count,)))
        return [dims.symbol(name) for name in names]

    def unique_name(self) -> str:
        """A name that keeps common subexpression elimination from merging a primitive."""
        return str(self._graph.now())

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
        if not isinstance(size, int) or (size > _MAX_DYNAMIC_LENGTHS and known_value(x) is None):
            raise ValueError(f"{role} must be a fixed and small number of integers, not {x.type}")
        value = known_value(self._measured(self.cast(x, DType.INT64), signed))
        if value is None:
            raise ValueError(f"{role} cannot be worked out within the limit on constant folding")
        return list(value.ravel().tolist())

    def _measured(self, x: Node, signed: bool, depth: int = 0) -> Node:
        """`x` with a symbol for each data-dependent element. Known elements stay known."""
        if known_value(x) is not None:
            return x
        size = dims.product(x.shape)
        assert isinstance(size, int)
        if found := self._graph.measured.get((x, signed)):
            return found
        whole = [dims.product(each.shape) for each in x.inputs]
        is_composite = isinstance(x.op, Concat | View) and depth < _MAX_SHAPE_DEPTH
        if is_composite and all(isinstance(n, int) and n <= size for n in whole):
            found = self.emit(x.op, *(self._measured(each, signed, depth + 1) for each in x.inputs))
        else:
            found = self.reshape(self.sizes(self._measure(x, size, signed)), x.shape)
        self._graph.measured[x, signed] = found
        return found

    def branch(
        self, condition: Node, if_true: Arm, if_false: Arm, reconcile: Reconcile | None = None
    ) -> list[Node]:
        """An if/else. An arm that cannot be built, or whose ranks differ from the first arm's,
        becomes a `Refusal`: it fails only the runs that take it.

        Exporters write a conditional Squeeze with arms of different ranks, and mean the first.
        """
        condition = self.reshape(condition, ())
        if condition.data is not None:
            return list(if_true() if condition.data else if_false())
        start, earlier_checks = self._graph.now(), len(self._graph.checks)
        arms = [self._attempt(arm) for arm in (if_true, if_false)]
        built = [arm for arm in arms if not isinstance(arm, ValueError)]
        if not built:
            raise ValueError(str(arms[0]))
        if reconcile and len(built) == len(arms):
            reconcile(*built)
        first, second = (self._or_refusal(built[0], arm) for arm in arms)
        captured = self._captured(first + second, start)
        source = self.emit(Branch(len(first)), condition, *first, *second, *captured)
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
        start = self._graph.now()
        try:
            return self.after_checks(arm(), start)
        except ValueError as error:
            return error

    def _record_check(self, results: list[Node], earlier_checks: int, refuses: bool) -> None:
        """A branch or a loop replaces the checks inside it, since keeping it alive keeps them."""
        checks = self._graph.checks
        if refuses or len(checks) > earlier_checks:
            checks[earlier_checks:] = results[:1]

    def after_checks(self, outputs: Sequence[Node], start: int = 0) -> list[Node]:
        """`outputs`, made to depend on every check that was built since `start`.

        A branch's results have the ranks and lengths of the arm that does not refuse. Constant
        folding uses those without using the results, which could leave the check as dead code.
        """
        created_at = self._graph.created_at
        checks = list(takewhile(lambda x: created_at[x] >= start, reversed(self._graph.checks)))
        if not (checks and outputs):
            return list(outputs)
        definitions = Graph((), {}, self._graph.definitions)

        def needs(node: Node) -> list[Node]:
            if created_at.get(node, start) < start:
                return []
            return [*certain_operands(node.op, node.inputs), *definitions.definitions_for(node)]

        reached = set(in_order(outputs, needs))
        if not (dead := [each for each in checks if each.inputs[0] not in reached]):
            return list(outputs)
        first, now = outputs[0], self._graph.now()
        always = self.constant(True, DType.BOOL)
        source = self.emit(Branch(1), always, first, first, *self._captured([first], now), *dead)
        return [self._result(source, 0, first.dtype, first.shape, now), *outputs[1:]]

    def _or_refusal(self, pattern: list[Node], arm: list[Node] | ValueError) -> list[Node]:
        """`arm` if it was built with the ranks of `pattern`, and else refusals of those ranks."""
        if isinstance(arm, ValueError):
            problem = str(arm)
        elif [x.rank for x in arm] == [x.rank for x in pattern]:
            return arm
        else:
            problem = f"it gives {_listed(arm)}, and the other {_listed(pattern)}"
        reason = f"these inputs take a branch that cannot be compiled: {problem}"
        return [self.emit(Refusal(reason, x.dtype, (0,) * x.rank)) for x in pattern]

    def loop(
        self,
        limit: Node,
        initial: Sequence[Node],
        body: Body,
        scanned: Sequence[Node] = (),
        initial_condition: Node | None = None,
    ) -> tuple[list[Node], list[Node]]:
        """The last state, and the stack of each collected tensor. `body` may be called again."""
        start, always = self._graph.now(), self.constant(True, DType.BOOL)
        limit = self.reshape(limit, ())
        initial = [self.reshape(initial_condition or always, ()), *initial]
        # Iterate to a fixed point: a length that the body changes gets a symbol, and the body is
        # built again, which may show that other lengths change too.
        shapes: list[list[Dim | None]] = [list(each.shape) for each in initial]
        earlier_checks = len(self._graph.checks)
        while True:
            del self._graph.checks[earlier_checks:]
            number = self._parameter(DType.INT64, ())
            state = [self._parameter(x.dtype, s) for x, s in zip(initial, shapes, strict=True)]
            items = [self._parameter(each.dtype, each.shape[1:]) for each in scanned]
            trip = body(number, state[1:], items)
            following = [self.reshape(trip.condition or always, ()), *trip.state]
            if (kept := _kept_lengths(shapes, following)) == shapes:
                break
            shapes = kept
            self._graph.body_reimports += 1
            if self._graph.body_reimports > MAX_BODY_REIMPORTS:
                raise ModelError(
                    f"node {quoted(self.origin)}: the shapes of the loops' state still change "
                    f"after {MAX_BODY_REIMPORTS} imports of their bodies; nest them less deeply"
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
            return all(self._graph.created_at.get(name, -1) < start for name in dims.symbols(size))

        shape = [size if size is not None and outlives(size) else None for size in shape]
        return self.emit(Result(position, dtype, *self._completed(shape)), source)

    def _completed(self, shape: Sequence[Dim | None]) -> tuple[Dims, tuple[str, ...]]:
        """The shape with a new symbol for each None, and those symbols."""
        names = {n: self._graph.new_symbol() for n, size in enumerate(shape) if size is None}
        sizes = (dims.symbol(names[n]) if size is None else size for n, size in enumerate(shape))
        return tuple(sizes), tuple(names.values())

    def _captured(self, outputs: Sequence[Node], start: int) -> list[Node]:
        def is_outer(node: Node) -> bool:
            return self._graph.created_at.get(node, start) < start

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
