"""Compares each of a model's nodes in FP16 or INT8 with FP32.

A node is replayed four ways. Exact inputs without rounding give the reference, and the lossy run's
inputs with rounding give that run. The other two give its own error and its inherited error.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from npu.compiler.analysis.sensitivity import is_copy
from npu.compiler.ir.graph import Graph, Node, in_order, under_views
from npu.compiler.names import named_nodes
from npu.compiler.passes.precision import is_exact_in_fp16
from npu.errors import InputError
from npu.isa.dtypes import Array
from npu.runtime.execution.outcomes import UNUSUAL_CLIPPING
from npu.runtime.programs.signature import Signature
from npu.tools.hpaa.fake_quantisation import FakeQuantize
from npu.tools.hpaa.parts import NodeSubgraph, cut
from npu.tools.hpaa.replay import Mode, Replay
from npu.tools.hpaa.report import (
    FP16_MAX,
    HEADROOM,
    Cause,
    Clipping,
    ErrorMetrics,
    Feeds,
    NodeReport,
    TensorErrors,
    distance,
)
from npu.tools.hpaa.trial import numbered


class NodeComparison:
    """Replays the nodes in order, and frees each tensor after its last use."""

    def __init__(
        self, model: onnx.ModelProto, graph: Graph, replay: Replay, tolerance: float
    ) -> None:
        self._model, self._graph = model, numbered(graph)
        self._replay, self._tolerance = replay, tolerance
        self._origins = dict(zip(self._graph.nodes, (x.origin for x in graph.nodes), strict=True))
        self._is_int8 = any(isinstance(node.op, FakeQuantize) for node in graph.nodes)
        self.gave_nan = False  # In an output, in FP32.
        tensors = self._graph.tensors
        results = [[tensors[x] for x in node.output if x in tensors] for node in model.graph.node]
        *self._parts, self._last = cut(self._graph, [*results, list(self._graph.outputs.values())])

    def run(
        self, feeds: Feeds, real: Feeds, expected: Feeds
    ) -> tuple[list[NodeReport], dict[str, ErrorMetrics]]:
        """Judges the `real` outputs against those `expected`. The replay supplies any missing."""
        signature = Signature(self._graph)
        self._sizes = signature.check_tensors(feeds)
        inputs = (feeds[info.name] for info in signature.inputs)
        self._exact: dict[Node, Array] = dict(zip(self._graph.inputs, inputs, strict=True))
        self._lossy = dict(self._exact)
        self._over_tolerance: set[Node] = set()
        nodes = list(self._reports())
        self._compare(self._last)
        self.gave_nan |= self._has_nan(list(self._graph.outputs.values()))
        return nodes, {
            name: distance(real.get(name, self._lossy[node]), expected.get(name, self._exact[node]))
            for name, node in self._graph.outputs.items()
        }

    def _reports(self) -> Iterator[NodeReport]:
        tensors = self._graph.tensors
        uses = Counter(x for part in (*self._parts, self._last) for x in part.inputs)
        for (name, node), part in zip(named_nodes(self._model), self._parts, strict=True):
            figures = self._compare(part)
            is_lossy = figures and any(map(self._replay.is_lossy, part.members))
            clipping = self._replay.clipping if is_lossy else Clipping()
            peaks = [self._replay.peaks.get(x.origin) for x in part.members]
            peak = max((each for each in peaks if each is not None), default=None)
            cause = self._cause(part, list(figures.values()), peak, clipping)
            named = {
                str(x): figures.get(tensors[x]) if x in tensors else None for x in node.output if x
            }
            culprits = self._culprits(part, cause)
            yield NodeReport(name, node.op_type, named, peak, cause, culprits, clipping)
            uses.subtract(part.inputs)
            for dead in (x for x in (*part.inputs, *part.outputs) if not uses[x]):
                self._exact.pop(dead, None)
                self._lossy.pop(dead, None)

    def lacking_headroom(self) -> list[str]:
        """The nodes that came close to overflowing, in the runs so far."""
        peaks = self._replay.peaks
        by_node = {x: peaks[x.origin] for x in self._graph.nodes if x.origin in peaks}
        return self._names(_at_risk(self._graph, by_node))

    def _compare(self, part: NodeSubgraph) -> dict[Node, TensorErrors]:
        if not part.outputs or any(x not in self._exact for x in part.inputs):
            return {}
        given, received = (
            [values[x] for x in part.inputs] for values in (self._exact, self._lossy)
        )
        if (exact := self._attempt("reference", part, given)) is None:
            return {}  # The real run has passed, so no output depends on this node.
        rounds = any(map(self._replay.is_lossy, part.members))
        inherits = not all(map(np.array_equal, given, received))
        own = self._attempt("lossy", part, given) if rounds else exact
        inherited = self._attempt("exact", part, received) if inherits else exact
        lossy = own if not inherits else inherited
        if rounds and inherits:
            lossy = self._attempt("lossy", part, received)
        self._sizes += tuple(zip(part.symbols, exact[-1].tolist(), strict=True))

        figures = {}
        for position, node in enumerate(part.outputs):
            reference = self._exact[node] = exact[position]
            found, *others = (x[position] if x else None for x in (lossy, own, inherited))
            error = distance(found, reference)
            shares = (error if x is found else distance(x, reference) for x in others)
            # If rounding gave another shape, later nodes continue from the reference.
            found = found if found is not None and found.shape == reference.shape else reference
            self._lossy[node] = found
            nans, infinities = (int(f(found).sum()) for f in (np.isnan, np.isinf))
            figures[node] = TensorErrors(
                nans, infinities, error, *(each.relative for each in shares)
            )
        return figures

    def _attempt(
        self, mode: Mode, part: NodeSubgraph, inputs: Sequence[Array]
    ) -> list[Array] | None:
        """None if the run rejects its inputs, as when a NaN has become an index or a length."""
        try:
            return self._replay.run(mode, part.graph, self._sizes, inputs)
        except InputError:
            return None

    def _cause(
        self,
        part: NodeSubgraph,
        figures: Sequence[TensorErrors],
        peak: float | None,
        clipping: Clipping,
    ) -> Cause | None:
        was_sound = self._over_tolerance.isdisjoint(part.inputs)
        if is_over_tolerance := any(each.error.relative > self._tolerance for each in figures):
            self._over_tolerance.update(part.outputs)
        if self._has_nan(part.outputs):
            return None if self._has_nan(part.inputs) else "nan"
        if (peak or 0) > FP16_MAX:
            return "overflow"
        if any(each.own_error > self._tolerance for each in figures):
            return "clipping" if clipping.share > UNUSUAL_CLIPPING else "rounding"
        is_amplified = is_over_tolerance and was_sound
        # In INT8 every product adds noise, so no one node takes it over the tolerance.
        return "amplification" if is_amplified and not self._is_int8 else None

    def _has_nan(self, nodes: Sequence[Node]) -> bool:
        """Whether any of these tensors has a NaN in FP32."""
        return any(np.isnan(self._exact[x]).any() for x in nodes if x in self._exact)

    def _culprits(self, part: NodeSubgraph, cause: Cause | None) -> list[str]:
        def is_rounded(node: Node) -> bool:
            return self._replay.is_lossy(node) and not is_exact_in_fp16(node)

        nodes = part.members if cause else []
        if cause == "amplification":  # Back as far as the last rounding on each path.
            nodes = in_order(part.inputs, lambda x: () if is_rounded(x) else x.inputs)
        weights = {x for x in nodes if x.data is not None and is_rounded(x)}
        blamed = [x for x in nodes if is_rounded(x) or weights.intersection(x.inputs)]
        return self._names([x for x in blamed if x not in weights])

    def _names(self, nodes: Sequence[Node]) -> list[str]:
        return list(filter(None, dict.fromkeys(map(self._origins.get, nodes))))


def _at_risk(graph: Graph, peaks: Mapping[Node, float]) -> list[Node]:
    """The tensors near FP16's limit, and then the rest of any residual stream that they are in.

    No margin is enough for a residual stream. In T5, one sentence makes its early layers forty
    times larger than another does.
    """
    large = [node for node, peak in peaks.items() if peak * HEADROOM > FP16_MAX]
    found = dict.fromkeys(x for x in large if not is_copy(x))  # A copy is kept with its source.
    links, pending, seen = _residual_links(graph), list(found), set(found)
    while pending:
        new = links[pending.pop()] - seen
        seen |= new
        pending += new
    return list(found | dict.fromkeys(x for x in peaks if x in seen and not is_copy(x)))


def _residual_links(graph: Graph) -> defaultdict[Node, set[Node]]:
    """Link each sum of two activations to its terms that are such sums, or have no other use."""
    links = defaultdict(set)
    sums = set()
    for node in graph.nodes:
        terms = list(map(under_views, node.inputs))
        if node.function == "add" and all(x.data is None for x in terms):
            sums.add(node)
            for term in terms:
                if term in sums or graph.use_counts[term] == 1:
                    links[node].add(term)
                    links[term].add(node)
    return links
