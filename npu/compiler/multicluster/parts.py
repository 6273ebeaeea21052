"""The parts of a model that is split by layers, and the graph of each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.multicluster.cuts import choose_cuts
from npu.compiler.multicluster.layers import constant_bytes, find_layers
from npu.compiler.partition.stages import Segment
from npu.compiler.partition.subgraphs import extract
from npu.errors import DeviceMemoryError, quoted
from npu.hardware.spec import CardSpec, format_size


@dataclass(frozen=True)
class Part:
    """One NPC cluster's pipeline stage. Tensors are positions in `graph.nodes`, for any process.

    Its program takes `takes`, which are the model's inputs or what earlier parts passed on. It
    gives `passes_on`, and then the model's outputs that are named in `gives`.
    """

    takes: tuple[int, ...]
    passes_on: tuple[int, ...]
    gives: tuple[str, ...]
    weights_bytes: int


def cut_into_parts(graph: Graph, count: int, spec: CardSpec) -> tuple[Part, ...]:
    """At most `count`. Raises DeviceMemoryError if no such parts each fit a cluster."""
    if control := graph.first_control:
        raise DeviceMemoryError(
            f"the model cannot be split by layers for clusters of {format_size(spec.ddr_bytes)}: "
            f"node {quoted(control.origin)} needs the host during a run, for a branch, a loop, "
            "a length or a random seed"
        )
    layers = find_layers(graph, spec)
    spans = [layers[span.start : span.stop] for span in choose_cuts(layers, count, spec.ddr_bytes)]
    positions = {node: position for position, node in enumerate(graph.nodes)}
    live_out: set[Node] = set()
    parts: list[Part] = []
    for span in reversed(spans):
        own = {node for layer in span for node in layer.nodes}
        taken = {node for layer in span for node in layer.operands} - own
        read = {node for layer in span for node in layer.reads}
        passed_on = own & live_out
        part = Part(
            takes=tuple(sorted(positions[x] for x in taken | read.intersection(graph.inputs))),
            passes_on=tuple(sorted(positions[x] for x in passed_on)),
            gives=tuple(name for layer in span for name in layer.outputs),
            weights_bytes=sum(map(constant_bytes, read)),
        )
        parts.insert(0, part)
        live_out |= taken
    return tuple(parts)


@dataclass(frozen=True, eq=False, repr=False)
class PartedModel(CompiledModel):
    """A compiled model whose segments are its parts. They all address the one block of weights."""

    parts: tuple[Part, ...] = ()

    @classmethod
    def of(cls, compiled: CompiledModel, parts: Sequence[Part]) -> "PartedModel":
        whole = {each.name: getattr(compiled, each.name) for each in fields(CompiledModel)}
        return replace(cls(**whole), programs=(), parts=tuple(parts))

    def segment(self, number: int) -> Segment:
        part, nodes = self.parts[number], self.graph.nodes
        outputs = [nodes[position] for position in part.passes_on]
        outputs += [self.graph.outputs[name] for name in part.gives]
        graph = extract(outputs, [nodes[each] for each in part.takes]).graph
        foreign_bytes = len(self.weights) - part.weights_bytes
        prefix = f"part {number + 1} of {len(self.parts)}: "
        return Segment(number, graph, foreign_bytes=foreign_bytes, error_prefix=prefix)
