"""Finds the launches of a run from the inputs' shapes alone. Nothing runs on a card.

This is partial evaluation. The host's control flow is interpreted as in a real run, but a tensor
that depends on an input's values is a placeholder, and the rest are folded like constants.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.control import Branch, Draw, Loop
from npu.compiler.ir.folding import evaluate
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import fixed
from npu.compiler.lowering.expansion.specialise import specialise
from npu.compiler.partition.stages import HostStage, Segment
from npu.errors import InputError, ModelError, quoted
from npu.isa import dims
from npu.isa.dtypes import Array
from npu.isa.tile import Shape
from npu.runtime.execution.flow import ControlFlowRun
from npu.runtime.programs.signature import Sizes

# Enough for the mask of a large image, whose sum may be a length.
_MAX_FOLDED_ELEMENTS = 1 << 22
# An error gives this reason only if no input is to blame.
_NOT_FOLDED = "which only a run can compute"


class DataDecidesError(ModelError):
    """The values of tensors, and not only their shapes, decide which programs a run launches."""


def launches_of(
    compiled: CompiledModel, sizes: Sizes, ddr_bytes: int
) -> Counter[tuple[int, Sizes]]:
    """How often a run launches each segment, by its number and sizes."""
    graph = compiled.graph
    if graph.is_straight_line:
        return Counter([(0, sizes)])
    inputs = []
    for name, node in graph.named_inputs.items():
        shape = tuple(dims.evaluate(each, dict(sizes)) for each in node.shape)
        inputs.append(_unknown(shape, node.dtype.numpy, f"the values of input {quoted(name)}"))
    run = _DryRun(sizes, ddr_bytes)
    run.run(graph, compiled.stages.main, inputs)
    return run.launches


class _UnknownReadError(Exception):
    """Its text is the `source` of a placeholder whose value the host needed."""


class _Unknown(np.ndarray):
    """A placeholder with a shape and a type. `source` says where its values would come from."""

    source: str

    def __array_finalize__(self, parent: object) -> None:
        self.source = getattr(parent, "source", "")

    def _refuse(self) -> NoReturn:
        raise _UnknownReadError(self.source)

    __bool__ = __int__ = tolist = _refuse


def _unknown(shape: Shape, dtype: np.dtype, source: str) -> _Unknown:
    placeholder = np.broadcast_to(np.zeros((), dtype), shape).view(_Unknown)
    placeholder.source = source
    return placeholder


class _DryRun(ControlFlowRun):
    def __init__(self, sizes: Sizes, ddr_bytes: int) -> None:
        super().__init__(self._launch, sizes, ddr_bytes)
        self.launches: Counter[tuple[int, Sizes]] = Counter()
        self._specialised: dict[tuple[int, Sizes], Graph] = {}

    def _launch(self, segment: Segment, sizes: Sizes, inputs: Sequence[Array]) -> list[Array]:
        self.launches[key := (segment.number, sizes)] += 1
        if key not in self._specialised:
            self._specialised[key] = specialise(segment.graph, dict(sizes))
        graph = self._specialised[key]
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes[len(inputs) :]:
            values[node] = _folded(node, [values[each] for each in node.inputs])
        return [_in_own_type(node, values[node]) for node in graph.outputs.values()]

    def _on_host(self, stage: HostStage) -> None:
        node = stage.node
        if isinstance(node.op, Draw):
            self._values[node] = _unknown((), node.dtype.numpy, "random numbers")
            return
        try:
            super()._on_host(stage)
        except _UnknownReadError as source:
            decision = {Branch: "which branch it takes", Loop: "how often it repeats"}
            raise DataDecidesError(
                f"node {quoted(node.origin)}: {decision.get(type(node.op), 'a length')} "
                f"depends on {source}"
            ) from None

    def _copy(self, array: Array) -> Array:
        return array

    def _stack(self, items: Sequence[Array]) -> Array | None:
        for each in items:
            if isinstance(each, _Unknown):
                return _unknown((len(items), *each.shape), each.dtype, each.source)
        return super()._stack(items)


def _folded(node: Node, operands: Sequence[Array]) -> Array:
    if node.data is not None:
        return node.data
    shape, dtype = fixed(node.shape), node.dtype.numpy
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if sources := [each.source for each in operands if isinstance(each, _Unknown)]:
        return _unknown(shape, dtype, min(sources, key=lambda each: each.endswith(_NOT_FOLDED)))
    if max([math.prod(shape), *(each.size for each in operands)]) <= _MAX_FOLDED_ELEMENTS:
        try:
            with np.errstate(all="ignore"):
                value = evaluate(node, list(map(_in_own_type, node.inputs, operands)))
        except ValueError as error:
            raise InputError(f"node {quoted(node.origin)}: {error}") from None
        if value is not None:
            return np.asarray(value)
    return _unknown(shape, dtype, f"node {quoted(node.origin)}, {_NOT_FOLDED}")


def _in_own_type(node: Node, value: Array) -> Array:
    """An FP32 constant may be stored in FP16."""
    return value.astype(node.dtype.numpy, copy=False)
