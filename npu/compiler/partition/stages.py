"""Cuts a graph at control flow: into segments for the card, and host stages between them.

Each segment becomes a program. A model without control flow or data-dependent shapes is one
segment. Otherwise a node is scheduled as late as possible, so that a few scalars that give a shape
do not cut up the network around them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu.compiler.ir.control import (
    Branch,
    Control,
    Loop,
    LoopParts,
    Parameter,
    Result,
    certain_operands,
)
from npu.compiler.ir.graph import Graph, Node, in_order
from npu.compiler.partition.subgraphs import Subgraph, cut, extract, is_among, rematerialisable

TRIPS = "#trips"  # The symbol for the length of a scan. No model's symbol can start so.


class ScanForm(NamedTuple):
    """A loop body's inputs: `carried` states, then `scanned` items. It outputs the states first."""

    carried: int
    scanned: int
    origin: str


@dataclass(eq=False)
class Segment:
    """`graph` computes the model's `outputs` from its `inputs`. Its shapes depend on `symbols`.

    With a `scan`, the graph is a loop's body, and the segment's program makes all the trips.
    """

    number: int
    graph: Graph
    inputs: tuple[Node, ...] = ()
    outputs: tuple[Node, ...] = ()
    symbols: tuple[str, ...] = ()
    scan: ScanForm | None = None
    is_fallback: bool = False  # It is a body that the host repeats only if the scan cannot run.
    foreign_bytes: int = 0  # Of a split model's weights, those that only its other parts hold.
    error_prefix: str = ""  # Which part of a split model it is.


@dataclass(frozen=True)
class HostStage:
    """A control primitive. `regions` are a branch's two arms, or a loop's body.

    A loop whose trips need nothing of the host can also run as one segment, its `scan`.
    """

    node: Node
    regions: tuple["Region", ...] = ()
    scan: Segment | None = None


Region = list[Segment | HostStage]


@dataclass(frozen=True)
class Stages:
    main: Region
    segments: list[Segment]


def find_stages(graph: Graph) -> Stages:
    """Raises ValueError if the control flow is not properly nested."""
    if graph.is_straight_line:
        whole = Segment(0, graph)
        return Stages([whole], [whole])
    return _Planner(graph).plan()


def unconditional_nodes(graph: Graph) -> list[Node]:
    """The nodes that every run computes once: all but the insides of branches and loops."""
    return _Planner(graph).pending(list(graph.outputs.values()))


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._ready: set[Node] = set(graph.inputs)
        self._members: dict[Segment, list[Node]] = {}
        self._scans: list[tuple[Segment, Node, Region]] = []
        self._live_out: set[Node] = set(graph.outputs.values())  # Those that must reach the host.
        self._copied = rematerialisable(graph)

    def plan(self) -> Stages:
        main = self._region(list(self._graph.outputs.values()))
        subgraphs = cut(list(self._members.values()), self._live_out, self._copied)
        for segment, subgraph in zip(self._members, subgraphs, strict=True):
            _fill(segment, subgraph)
        for number, (scan, node, body) in enumerate(self._scans, len(self._members)):
            scan.number = number
            self._finish_scan(scan, node, body)
        return Stages(main, [*self._members, *(scan for scan, _, _ in self._scans)])

    def _needs(self, node: Node) -> list[Node]:
        """What must be there before `node`, whichever way a branch or a loop then goes."""
        operands = list(certain_operands(node.op, node.inputs))
        match node.op:
            case Loop():
                parameters = node.op.parts(node.inputs).parameters
                operands += (x for each in parameters for x in self._graph.definitions_for(each))
            case Parameter():
                raise ValueError("a loop's parameter is used outside its body")
        return [*operands, *self._graph.definitions_for(node)]

    def pending(self, targets: Sequence[Node]) -> list[Node]:
        return in_order(targets, self._needs, self._ready)

    def _region(self, outputs: Sequence[Node], parameters: Sequence[Node] = ()) -> Region:
        self._live_out.update(outputs)
        self._ready.update(parameters)
        pending = self.pending(outputs)
        region: Region = []
        for level in self._levels(pending):
            region += self._segment([each for node in level for each in self._needs(node)])
            for node in level:
                region.append(self._host_stage(node))
                self._ready.add(node)
        region += self._segment(outputs)
        self._ready.difference_update(pending, parameters)
        return region

    def _levels(self, pending: Sequence[Node]) -> Iterator[list[Node]]:
        """The host's nodes by dependency depth. One segment computes all operands of a level."""
        depths: dict[Node, int] = {}
        levels = defaultdict(list)
        for node in pending:
            depths[node] = max((depths.get(each, 0) for each in self._needs(node)), default=0)
            if isinstance(node.op, Control):
                depths[node] += 1
                levels[depths[node]].append(node)
        return (levels[depth] for depth in sorted(levels))

    def _segment(self, targets: Sequence[Node]) -> Region:
        if not (members := self.pending(targets)):
            return []
        segment = Segment(len(self._members), Graph((), {}))
        self._members[segment] = members
        self._ready.update(members)
        return [segment]

    def _host_stage(self, node: Node) -> HostStage:
        match node.op:
            case Branch():
                branch = node.op.parts(node.inputs)
                self._live_out.add(branch.condition)
                arms = (self._region(branch.if_true), self._region(branch.if_false))
                return HostStage(node, arms)
            case Loop():
                loop = node.op.parts(node.inputs)
                self._live_out.update((loop.limit, *loop.initial, *loop.scanned))
                are_parameters = all(isinstance(x.op, Parameter) for x in loop.parameters)
                if not (are_parameters and self._ready.isdisjoint(loop.parameters)):
                    raise ValueError("a loop's parameters are not its own")
                body = self._region((*loop.following, *loop.collected), loop.parameters)
                if not _is_scan(loop, body):
                    return HostStage(node, (body,))
                self._scans.append((Segment(0, Graph((), {})), node, body))
                return HostStage(node, (body,), self._scans[-1][0])
            case Result(position):
                source = node.inputs[0].op
                count = source.count if isinstance(source, Branch) else 0
                count = source.carried + source.collected if isinstance(source, Loop) else count
                if not 0 <= position < count:
                    raise ValueError("a result of nothing")
        self._live_out.update(node.inputs)
        return HostStage(node)

    def _finish_scan(self, scan: Segment, node: Node, body: Region) -> None:
        """The trip number is one more scanned item. Its other inputs are those of the body."""
        assert isinstance(node.op, Loop)
        loop = node.op.parts(node.inputs)
        scan.scan = ScanForm(len(loop.state) - 1, 1 + len(loop.items), node.origin)
        members: set[Node] = set()
        for segment in (each for each in body if isinstance(each, Segment)):
            segment.is_fallback = True
            members.update(self._members[segment])
        inputs = (*loop.state[1:], loop.trip, *loop.items)
        outputs = (*loop.following[1:], *loop.collected)
        _fill(scan, extract(outputs, inputs, is_among(members, self._copied)))


def _fill(segment: Segment, subgraph: Subgraph) -> None:
    segment.graph, segment.inputs, segment.outputs = subgraph
    segment.symbols = tuple(sorted({name for x in segment.graph.nodes for name in x.symbols}))


def _is_scan(loop: LoopParts[Node], body: Region) -> bool:
    """Whether it is a counted loop with fixed state shapes, whose whole body is on the card."""
    goes_on, following = loop.following[0], loop.following[1:]
    return (
        (goes_on is loop.state[0] or (goes_on.data is not None and bool(goes_on.data)))
        and all(isinstance(each, Segment) for each in body)
        and not any(isinstance(x.op, Parameter) and x.op.symbols for x in loop.parameters)
        and [x.shape for x in loop.state[1:]] == [x.shape for x in following]
    )
