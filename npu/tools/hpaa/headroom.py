"""Which of the tensors that are stored as FP16 may overflow on inputs other than the samples."""

from collections import defaultdict
from collections.abc import Mapping

from npu.compiler.analysis.sensitivity import is_copy
from npu.compiler.ir.graph import Graph, Node, under_views
from npu.tools.hpaa.report import FP16_MAX, HEADROOM


def at_risk(graph: Graph, peaks: Mapping[Node, float]) -> list[Node]:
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
