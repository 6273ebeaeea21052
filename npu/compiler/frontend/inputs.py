"""A model's inputs, with a symbolic dimension for each dynamic axis."""

import keyword
from collections import defaultdict
from collections.abc import Mapping
from itertools import count

import onnx

from npu.compiler.description import axes_of
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.element_types import stored_type
from npu.compiler.ir.graph import Node
from npu.compiler.ir.named_axes import Axes, means_unknown
from npu.compiler.ir.primitives import Input
from npu.errors import quoted
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.tile import Shape


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights among the inputs too. Those are constants."""
    constants = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in constants]


def declared_axes(graph: onnx.GraphProto) -> dict[str, Axes]:
    """The axes of each input that declares a rank."""
    ranked = (x for x in fed_inputs(graph) if x.type.tensor_type.HasField("shape"))
    return {info.name: axes_of(info) for info in ranked}


def model_inputs(
    graph: onnx.GraphProto, shapes: Mapping[str, Shape], tie_axes: bool = True
) -> dict[str, Node]:
    """With `tie_axes`, axes with one name share a symbol, unless they differ in these `shapes`.

    The shapes also give a rank to the inputs that declare none.
    """
    symbols, inputs, declared = _Symbols(tie_axes), {}, declared_axes(graph)
    for info in fed_inputs(graph):
        try:
            if not info.type.HasField("tensor_type"):
                raise ValueError("only tensors are supported")
            shape = symbols.shape(declared.get(info.name), shapes.get(info.name))
            dtype = stored_type(element_type(info.type.tensor_type.elem_type))
            op = Input(info.name, dtype, shape)
            inputs[info.name] = Node.make(op, origin=info.name)
        except ValueError as error:
            raise ValueError(f"input {quoted(info.name)}: {error}") from error
    return inputs


class _Symbols:
    def __init__(self, tie_axes: bool) -> None:
        self._tie_axes, self._numbers = tie_axes, count()
        self._by_length: defaultdict[str, dict[int, Dim]] = defaultdict(dict)

    def anonymous(self) -> Dim:
        return dims.symbol(f"_{next(self._numbers)}")

    def named(self, name: str | None, example: int | None) -> Dim:
        """If the examples give a name several lengths, all but the first get anonymous symbols."""
        if not (self._tie_axes and name and _is_real_name(name)):
            return self.anonymous()
        if example is None:
            return dims.symbol(name)
        if example not in (known := self._by_length[name]):
            known[example] = self.anonymous() if known else dims.symbol(name)
        return known[example]

    def shape(self, axes: Axes | None, example: Shape | None) -> Dims:
        """If an input has a name on two axes, only the first shares its symbol with others."""
        if axes is None:
            if example is not None:
                return tuple(self.anonymous() for _ in example)
            raise ValueError(
                "its rank is not declared; compile the model with a shape for it, such as "
                "`stc compile --shape NAME=1x3x224x224`, and any lengths will then do; "
                "in a model repository, give it `dims` in config.pbtxt"
            )
        lengths = example if example and len(example) == len(axes) else [None] * len(axes)
        shape: list[Dim] = []
        seen: set[str | None] = set()
        for axis, length in zip(axes, lengths, strict=True):
            if isinstance(axis, int):
                shape.append(axis)
            else:
                shape.append(self.anonymous() if axis in seen else self.named(axis, length))
                seen.add(axis)
        return tuple(shape)


def _is_real_name(name: str) -> bool:
    """Whether it can be a symbol, and is not a placeholder such as `unk`."""
    usable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return usable and name[0] != "_" and not means_unknown(name)
