"""A model's inputs and outputs, and the checks of a caller's tensors against them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from npu.compiler.ir.edge import NO_EDGE, Edge, Labels
from npu.compiler.ir.element_types import EmulatedType, described, type_of
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input
from npu.errors import InputError, TiedAxesError, quoted
from npu.isa import dims
from npu.isa.dtypes import Array
from npu.isa.program import Program
from npu.isa.tile import Shape
from npu.runtime.programs.edge_codec import EdgeCodec

Sizes = tuple[tuple[str, int], ...]  # Each symbol, with its value.

_ONNX_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A dynamic axis is given by its name or formula, or as None.

    Strings have the dtype `object`. An output of ZipMap is its scores, with `labels` for columns.
    """

    name: str
    dtype: np.dtype[Any]
    shape: list[int | str | None]
    labels: Labels = ()

    @property
    def type(self) -> str:
        """As ONNX Runtime spells it, such as `tensor(float)`."""
        if self.labels:
            key = "string" if isinstance(self.labels[0], str) else "int64"
            return f"seq(map({key},tensor(float)))"
        if isinstance(emulated := type_of(self.dtype), EmulatedType):
            return f"tensor({emulated.onnx_name.lower()})"
        return f"tensor({_ONNX_NAMES.get(self.dtype.name, self.dtype.name)})"

    def as_maps(self, scores: Array) -> list[dict[int | str, float]]:
        """An output with `labels`, as ONNX Runtime gives it."""
        return [dict(zip(self.labels, row, strict=True)) for row in scores.tolist()]

    def __str__(self) -> str:
        return described(self.dtype, ("?" if size is None else size for size in self.shape))


def _info(name: str, node: Node, edge: Edge) -> TensorInfo:
    shape = [n if isinstance(n, int) else dims.public_text(n) for n in node.shape]
    return TensorInfo(name, edge.types.get(name, node.dtype).numpy, shape, edge.maps.get(name, ()))


class Signature:
    """With an `edge`, its types are those that callers see, and `codec` converts to the graph's."""

    def __init__(self, graph: Graph, edge: Edge = NO_EDGE) -> None:
        self._nodes = {node.op.name: node for node in graph.inputs if isinstance(node.op, Input)}
        self.inputs = tuple(_info(name, node, edge) for name, node in self._nodes.items())
        self.outputs = tuple(_info(name, node, edge) for name, node in graph.outputs.items())
        self._edge, self.codec = edge, EdgeCodec(edge) if edge.types else None
        self._output_names = list(graph.outputs)
        self._bind = lru_cache(maxsize=256)(partial(_bind, self.inputs, graph.inputs))

    def fixed_shapes(self) -> dict[str, Shape]:
        """The shapes of the inputs that have no dynamic axis."""
        known = {info.name: [n for n in info.shape if isinstance(n, int)] for info in self.inputs}
        return {k: tuple(v) for k, v in known.items() if len(v) == self._nodes[k].rank}

    def shapes_of(self, programs: Sequence[Program]) -> tuple[dict[str, Shape], ...]:
        """The distinct input shapes that these programs were made for."""
        distinct = dict.fromkeys(tuple(tile.shape for tile in each.inputs) for each in programs)
        return tuple(dict(zip(self._nodes, shapes, strict=False)) for shapes in distinct)

    def check_outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        """The outputs to return: those named, or all of them if `names` is empty."""
        for name in names or ():
            if name not in self._output_names:
                raise InputError(
                    f"unknown output {quoted(name)}: the model gives {_listed(self._output_names)}"
                )
        return names or self._output_names

    def check_device_outputs(self, names: Sequence[str] | None) -> None:
        for name in self.check_outputs(names):
            if emulated := self._edge.types.get(name):
                raise InputError(
                    f"output {quoted(name)} is {emulated.name}, which a tensor on the card cannot "
                    "be; use `run`"
                )

    def check_tensors(self, feeds: Mapping[str, Array]) -> Sizes:
        """Check names, types and shapes, and return the value that they give each symbol."""
        self._check_names(feeds)
        for info in self.inputs:
            tensor = feeds[info.name]
            if tensor.dtype != info.dtype and type_of(tensor.dtype) is not type_of(info.dtype):
                raise _mismatch(info, tensor.dtype, tensor.shape)
        return self.bind({name: tensor.shape for name, tensor in feeds.items()})

    def check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        """As `check_tensors`. Inputs with a fixed shape may be left out."""
        complete = self.fixed_shapes() | {name: tuple(shape) for name, shape in shapes.items()}
        self._check_names(complete)
        for name, shape in complete.items():
            if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
                raise InputError(f"input {quoted(name)}: {list(shape)} is not a shape")
        return self.bind({name: tuple(map(int, shape)) for name, shape in complete.items()})

    def _check_names(self, given: Mapping[str, object]) -> None:
        if given.keys() == self._nodes.keys():
            return
        unknown = [name for name in given if name not in self._nodes]
        missing = [name for name in self._nodes if name not in given]
        problem = (
            f"unknown input {_listed(unknown)}" if unknown else f"missing input {_listed(missing)}"
        )
        raise InputError(f"{problem}: the model takes {_listed(self._nodes) or 'none'}")

    def bind(self, shapes: Mapping[str, Shape]) -> Sizes:
        """As `check_shapes`, given a valid tuple for each input. The result is cached."""
        return self._bind(*[shapes[name] for name in self._nodes])


def _bind(infos: Sequence[TensorInfo], nodes: Sequence[Node], *shapes: Shape) -> Sizes:
    """TiedAxesError means that nothing else is wrong with the shapes."""
    for info, node, shape in zip(infos, nodes, shapes, strict=True):
        if len(shape) != node.rank or any(map(dims.differ, shape, node.shape)):
            raise _mismatch(info, info.dtype, shape)
    sizes: dict[str, int] = {}
    for info, node, shape in zip(infos, nodes, shapes, strict=True):
        for size, dim in zip(shape, node.shape, strict=True):
            if (name := dims.symbol_name(dim)) and sizes.setdefault(name, size) != size:
                first = next(x for x, own in zip(infos, nodes, strict=True) if dim in own.shape)
                axis = f"axis {quoted(name)}" if dims.public_text(dim) else "an axis of one name"
                raise TiedAxesError(
                    f"{axis} is {sizes[name]} in input {quoted(first.name)} "
                    f"but {size} in input {quoted(info.name)}"
                )
    return tuple(sizes.items())


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(quoted, names))


def _mismatch(info: TensorInfo, dtype: np.dtype[Any], shape: Shape) -> InputError:
    got = described(dtype, shape)
    return InputError(f"input {quoted(info.name)}: expected {info}, got {got}")
