"""Limits on a model's size. Nested function calls can expand a small file into a huge graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx

from npu.compiler.frontend import functions
from npu.compiler.frontend.topology import subgraphs
from npu.errors import ModelError, quoted
from npu.hardware.spec import MIB, format_size

MAX_NODES = 250_000
MAX_NESTING = 32
MAX_EXPANDED_BYTES = 512 * MIB


def check_size(model: onnx.ModelProto) -> None:
    """Counts each function once, so its time is linear in the size of the file."""
    local = functions.local_functions(model)
    counts: dict[functions.Key, int | None] = {}  # None while a function is being counted.

    def count_call(key: functions.Key, depth: int) -> int:
        if key not in counts:
            counts[key] = None
            counts[key] = count(local[key].node, depth)
        if (found := counts[key]) is None:
            raise ModelError(f"the function {quoted(key[1])} calls itself; write it as a Loop")
        return found

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in nodes:
            total += 1 + sum(count(each.node, depth + 1) for each in subgraphs(node))
            if (key := functions.key_of(node)) in local:
                total += count_call(key, depth + 1)
        return total

    _check_nodes(count(model.graph.node, 0))


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"the model has over {MAX_NESTING} levels of functions and subgraphs")


def _check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(
            f"the model has over {MAX_NODES} nodes with its functions expanded; "
            "export it in parts, or with a Loop for what repeats"
        )


@dataclass
class ExpansionCounter:
    """Counts what `check_size` cannot see: ONNX's function bodies, and graphs as attributes."""

    nodes: int = 0
    expanded_bytes: int = 0

    def count_node(self) -> None:
        self.nodes += 1
        _check_nodes(self.nodes)

    def count_call(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> None:
        """Each call copies its body, and an attribute's value for each reference to it."""
        given = functions.attributes_of(function, call)
        self.count_bytes(function.ByteSize() + _referenced_bytes(function.node, given))

    def count_bytes(self, size_bytes: int) -> None:
        self.expanded_bytes += size_bytes
        if self.expanded_bytes > MAX_EXPANDED_BYTES:
            raise ModelError(
                f"the model's functions expand to over {format_size(MAX_EXPANDED_BYTES)}; "
                "pass them their weights as inputs"
            )


def _referenced_bytes(
    nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]
) -> int:
    total = 0
    for node in nodes:
        names = (each.ref_attr_name for each in node.attribute)
        total += sum(given[name].ByteSize() for name in names if name in given)
        total += sum(_referenced_bytes(each.node, given) for each in subgraphs(node))
    return total
