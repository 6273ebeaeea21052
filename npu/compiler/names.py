"""Resolves the ONNX node and tensor names that a user gives (`--keep-fp32`, `--watch`)."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches

import onnx

from npu.compiler.frontend.functions import key_of, local_functions
from npu.compiler.frontend.inputs import fed_inputs
from npu.compiler.frontend.topology import given_tensors, node_name, subgraphs
from npu.compiler.ir.graph import Graph, Node, under_views
from npu.compiler.options import CompileOptions
from npu.errors import InputError, quoted

# Comparing two names takes time that is quadratic in their lengths.
_MAX_COMPARED_LENGTH = 200


def named_nodes(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    """The nodes of its main graph with their names, in the order of the file."""
    return ((node_name(node, number), node) for number, node in enumerate(model.graph.node))


def node_operators(model: onnx.ModelProto, graph: Graph) -> dict[str, str]:
    """The operator of each node by its origin, in the subgraphs and functions that `graph` has."""
    origins, local = sorted({node.origin for node in graph.nodes}), local_functions(model)
    found: dict[str, str] = {}
    pending, calls = [("", model.graph.node)], set()
    while pending:
        prefix, nodes = pending.pop()
        for number, node in enumerate(nodes):
            origin = prefix + node_name(node, number)
            found.setdefault(origin, str(node.op_type))
            inner, key = f"{origin}/", key_of(node)
            at = bisect_left(origins, inner)
            if at < len(origins) and origins[at].startswith(inner):
                pending += ((inner, each.node) for each in subgraphs(node))
                if key in local and (inner, key) not in calls:  # Callers may share a name.
                    calls.add((inner, key))
                    pending.append((inner, local[key].node))
    return found


def input_names(model: onnx.ModelProto) -> list[str]:
    return [info.name for info in fed_inputs(model.graph)]


def results_of(model: onnx.ModelProto, nodes: Collection[str]) -> list[str]:
    return [x for name, node in named_nodes(model) if name in nodes for x in node.output if x]


def check_tensors(model: onnx.ModelProto, names: Iterable[str]) -> None:
    known = given_tensors(model.graph)
    known.update(x for node in model.graph.node for x in node.output if x)
    for name in names:
        if name in known:
            continue
        if results := results_of(model, [name]):
            advice = f"that is a node, which gives {', '.join(map(quoted, results))}"
        else:
            advice = _nearest(name, known) or "`stc hpaa --json` lists those of its top level"
        raise InputError(f"cannot watch {quoted(name)}: the model has no such tensor; {advice}")


def kept_in_fp32(model: onnx.ModelProto, graph: Graph, options: CompileOptions) -> set[Node]:
    """The tensors that must stay FP32: those of `keep_fp32` nodes, their weights, and `watch`.

    `graph.tensors` must have those nodes' results, since a pass may have merged them into others.
    """
    names, top_level = set(options.keep_fp32), {name for name, _ in named_nodes(model)}
    known = top_level | {node.origin for node in graph.nodes if node.origin}
    if unknown := sorted(names - known):
        advice = _nearest(unknown[0], known) or "`stc hpaa --fix` writes a list for this model"
        raise InputError(
            f"cannot keep {quoted(unknown[0])} in FP32: the model has no such node; {advice}"
        )
    callers = tuple(f"{name}/" for name in names)  # Of functions, branches and loops.
    kept = {
        node
        for node in graph.nodes
        if node.origin in names
        or (node.origin not in top_level and node.origin.startswith(callers))
    }
    results = [graph.tensors[x] for x in results_of(model, names) if x in graph.tensors]
    kept.update(map(under_views, results))
    operands = (under_views(each) for node in kept for each in node.inputs)
    weights = [each for each in operands if each.value is not None]
    return kept.union(weights, (under_views(graph.outputs[name]) for name in options.watch))


def _nearest(name: str, known: Iterable[object]) -> str:
    texts = (x for x in known if isinstance(x, str) and len(x) <= _MAX_COMPARED_LENGTH)
    matches = get_close_matches(name[:_MAX_COMPARED_LENGTH], sorted(texts))
    return f"did you mean {' or '.join(map(quoted, matches))}?" if matches else ""
