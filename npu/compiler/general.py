"""A model's general graph, in which every dynamic axis of every input has a symbol of its own.

Models are first compiled as a *tied* graph, in which axes with one name share a symbol. Fusion and
the batch axis analysis rely on that. But ONNX's axis names are only hints, so a request may give
such axes different lengths, and then the general graph runs it. The general graph's weights are
those of the tied graph, followed by the few constants that only it needs.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from npu.compiler.ir.control import Branch
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Constant
from npu.compiler.partition.stages import unconditional_nodes
from npu.compiler.storage import graph_format, kernel_format
from npu.errors import ModelError
from npu.isa import dims
from npu.isa.dtypes import Array
from npu.isa.memory import aligned
from npu.isa.storage import stcm
from npu.isa.tile import Shape

_GRAPH_SECTION, _KERNELS_SECTION = "general.graph", "general.kernels"


class General(NamedTuple):
    graph: Graph
    weights: Array


# Compiles or decodes the general graph. Raises ModelError, with advice, if it is not available.
MakeGeneral = Callable[[], General]


def has_tied_axes(graph: Graph) -> bool:
    free = [dim for node in graph.inputs for dim in node.shape if not isinstance(dim, int)]
    return len(set(free)) < len(free)


def may_ignore_inputs(graph: Graph) -> bool:
    """Whether some input is read only inside a branch, as a merged decoder's KV cache is.

    Callers give such an input any shape when they know that it will be ignored.
    """
    if not graph.has(Branch):
        return False
    always = {*graph.outputs.values()}
    for node in unconditional_nodes(graph):
        always.update(node.inputs[:1] if isinstance(node.op, Branch) else node.inputs)
    return any(x not in always and graph.use_counts[x] for x in graph.inputs)


def breaks_ties(graph: Graph, shapes: Mapping[str, Shape]) -> bool:
    """Whether these shapes, of any of its inputs, give two tied axes different lengths."""
    lengths = {
        (dim, size)
        for name, node in graph.named_inputs.items()
        if len(shape := shapes.get(name, ())) == node.rank
        for dim, size in zip(node.shape, shape, strict=True)
        if dims.symbol_name(dim)
    }
    return len(dict(lengths)) < len(lengths)


def unavailable(reason: str) -> General:
    raise ModelError(reason)


def sections_of(make: MakeGeneral) -> dict[str, bytes | Array]:
    """The general graph's sections of a .stcm file. Its `weights` replace the tied graph's."""
    try:
        general = make()
    except ModelError:
        return {}
    sections: dict[str, bytes | Array] = {"weights": general.weights}
    sections[_GRAPH_SECTION] = graph_format.encode(general.graph)
    if kernels := graph_format.kernels_in(general.graph):
        sections[_KERNELS_SECTION] = kernel_format.encode(kernels)
    return sections


def from_sections(sections: Mapping[str, Array], tied: Graph) -> tuple[Array, MakeGeneral | None]:
    """The tied graph's part of a file's weights, and a lazy decoder of the general graph."""
    weights = sections["weights"]
    if not has_tied_axes(tied):
        return weights, None
    if _GRAPH_SECTION not in sections:
        reason = (
            "this .stcm file needs axes with one name to have one length; compile its ONNX file "
            "again with this release, or export it with a different name for each of these axes"
        )
        return weights, partial(unavailable, reason)
    constants = (x.op for x in tied.nodes if isinstance(x.op, Constant))
    end = max(((x.address or 0) + aligned(x.data.nbytes) for x in constants), default=0)
    return weights[:end], partial(_decode, sections, tied)


def _decode(sections: Mapping[str, Array], tied: Graph) -> General:
    weights, traces = sections["weights"], sections.get(_KERNELS_SECTION)
    kernels = [] if traces is None else kernel_format.decode(traces.tobytes())
    graph = graph_format.decode(sections[_GRAPH_SECTION].tobytes(), weights, kernels)
    if has_tied_axes(graph) or _interface(graph) != _interface(tied):
        raise stcm.damaged("its general graph is that of another model")
    return General(graph, weights)


def _interface(graph: Graph) -> list[object]:
    inputs = [
        (name, x.dtype, [dim if isinstance(dim, int) else None for dim in x.shape])
        for name, x in graph.named_inputs.items()
    ]
    return [inputs, [(name, x.dtype) for name, x in graph.outputs.items()]]
