"""Cuts a graph into segments, each of which becomes a program, and what the host does between.

A model without control flow or lengths from data is one segment. Otherwise a node is computed as
late as it can be, so that a few scalars that give a shape do not cut up the network around them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npu.compiler.control import Branch, Control, Loop, Parameter, Result, certain_operands
from npu.compiler.graph import Graph, Node, in_order
from npu.compiler.primitives import Constant, Iota, Sizes, View


@dataclass(eq=False)
class Segment:
    """`graph` computes the model's `outputs` from its `inputs`. Its shapes depend on `symbols`."""

    number: int
    graph: Graph
    inputs: tuple[Node, ...] = ()
    outputs: tuple[Node, ...] = ()
    symbols: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostStage:
    """A control primitive. `regions` are a branch's two arms, or a loop's body."""

    node: Node
    regions: tuple["Region", ...] = ()


Region = list[Segment | HostStage]


@dataclass(frozen=True)
class Stages:
    main: Region
    segments: list[Segment]


def find_stages(graph: Graph) -> Stages:
    """Raises ValueError if the control flow is not properly nested."""
    if graph.is_static:
        whole = Segment(0, graph)
        return Stages([whole], [whole])
    return _Planner(graph).plan()


def unconditional_nodes(graph: Graph) -> list[Node]:
    """Those that every run computes once: all but the insides of branches and loops."""
    return _Planner(graph).pending(list(graph.outputs.values()))


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._ready: set[Node] = set(graph.inputs)
        self._members: dict[Segment, list[Node]] = {}
        self._wanted: set[Node] = set(graph.outputs.values())  # Those that must reach the host.
        self._free: set[Node] = set()  # Those that any segment can make for itself.
        for node in graph.nodes:
            is_view_of_free = isinstance(node.op, View) and node.inputs[0] in self._free
            if is_view_of_free or isinstance(node.op, Constant | Sizes | Iota):
                self._free.add(node)

    def plan(self) -> Stages:
        main = self._region(list(self._graph.outputs.values()))
        for segment in reversed(self._members):  # What a later one reads, an earlier one must give.
            self._finish(segment)
        return Stages(main, list(self._members))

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
        self._wanted.update(outputs)
        self._ready.update(parameters)
        pending = self.pending(outputs)
        region: Region = []
        for wave in self._waves(pending):
            region += self._segment([each for node in wave for each in self._needs(node)])
            for node in wave:
                region.append(self._host_stage(node))
                self._ready.add(node)
        region += self._segment(outputs)
        self._ready.difference_update(pending, parameters)
        return region

    def _waves(self, pending: Sequence[Node]) -> Iterator[list[Node]]:
        """The host's nodes, in groups for which one segment can compute all operands."""
        depths: dict[Node, int] = {}
        waves = defaultdict(list)
        for node in pending:
            depths[node] = max((depths.get(each, 0) for each in self._needs(node)), default=0)
            if isinstance(node.op, Control):
                depths[node] += 1
                waves[depths[node]].append(node)
        return (waves[depth] for depth in sorted(waves))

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
                self._wanted.add(branch.condition)
                arms = (self._region(branch.if_true), self._region(branch.if_false))
                return HostStage(node, arms)
            case Loop():
                loop = node.op.parts(node.inputs)
                self._wanted.update((loop.limit, *loop.initial, *loop.scanned))
                if any(
                    not isinstance(x.op, Parameter) or x in self._ready for x in loop.parameters
                ):
                    raise ValueError("a loop's parameters are not its own")
                body = self._region((*loop.following, *loop.collected), loop.parameters)
                return HostStage(node, (body,))
            case Result(position):
                source = node.inputs[0].op
                count = source.count if isinstance(source, Branch) else 0
                count = source.carried + source.collected if isinstance(source, Loop) else count
                if not 0 <= position < count:
                    raise ValueError("a result of nothing")
        self._wanted.update(node.inputs)
        return HostStage(node)

    def _finish(self, segment: Segment) -> None:
        members = set(self._members[segment])
        segment.outputs = tuple(each for each in self._members[segment] if each in self._wanted)

        def is_own(node: Node) -> bool:
            return node in members or node in self._free

        own: dict[Node, Node] = {}
        for node in in_order(segment.outputs, lambda x: x.inputs if is_own(x) else ()):
            if is_own(node):
                own[node] = node.with_inputs(tuple(own[each] for each in node.inputs))
            else:
                own[node] = node.as_input(str(len(segment.inputs)))
                segment.inputs += (node,)
        self._wanted.update(segment.inputs)
        outputs = {str(number): own[node] for number, node in enumerate(segment.outputs)}
        segment.graph = Graph(tuple(own[node] for node in segment.inputs), outputs)
        segment.symbols = tuple(sorted({name for node in own.values() for name in node.symbols}))
