"""How the nodes of a graph or a function use its tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx

_SHAPE_READERS = ("Shape", "Size")


@dataclass(frozen=True)
class Readers:
    """The nodes of one graph or function, and the names of its outputs."""

    nodes: Sequence[onnx.NodeProto] = ()
    outputs: Sequence[str] = ()

    def need_elements(self, name: str) -> bool:
        """Whether anything reads more of this tensor than its shape."""
        return name in self._read

    @cached_property
    def _read(self) -> frozenset[str]:
        return frozenset((*self.outputs, *_read_by(self.nodes)))


def _read_by(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        if node.domain or node.op_type not in _SHAPE_READERS:
            yield from node.input
        for attribute in node.attribute:
            yield from (each.name for each in attribute.g.output)
            yield from _read_by(attribute.g.node)
