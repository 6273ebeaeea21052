"""What a configuration changes in an ONNX graph's inputs, before the graph is compiled."""

from dataclasses import dataclass, field

import onnx

from npu.compiler.frontend.inputs import declared_axes
from npu.compiler.frontend.tensors import OnnxModel, tensor_data
from npu.compiler.ir.constants.lazy import whole
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array
from serving.core.config import ModelConfig
from serving.core.tensors import Tensors


@dataclass(frozen=True)
class InputEdits:
    """`key` has a line for each edit, for the compile cache. `defaults` are optional inputs'."""

    key: tuple[str, ...] = ()
    defaults: Tensors = field(default_factory=dict)


def configure_inputs(model: OnnxModel, config: ModelConfig) -> InputEdits:
    """Edit the graph in place.

    An optional input loses its initializer, which the compiler would take for a constant and which
    the daemon feeds instead. An input that declares no rank gets the configuration's shape.
    """
    graph, key = model.proto.graph, []
    defaults: dict[str, Array] = {}
    infos = {info.name: info for info in graph.input}
    for each in (x for x in config.inputs if x.name in infos):
        if each.optional and (default := _take_initializer(model, each.name)):
            defaults |= default
            key.append(f"fed {each.name!r}")
        tensor = infos[each.name].type.tensor_type
        if infos[each.name].type.HasField("tensor_type") and not tensor.HasField("shape"):
            batch = [_batch_axis_name(graph)] if config.max_batch_size else []
            sizes = each.dims if each.reshape is None else each.reshape
            axes = [*batch, *(None if size == -1 else size for size in sizes)]
            tensor.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, axes).tensor_type)
            key.append(f"shape {each.name!r} {axes}")
    return InputEdits(tuple(sorted(key)), defaults)


def _take_initializer(model: OnnxModel, name: str) -> Tensors:
    graph = model.proto.graph
    for position, tensor in enumerate(graph.initializer):
        if tensor.name == name:
            try:
                value = whole(tensor_data(tensor, model.external))
            except (ValueError, TypeError) as error:
                raise ModelError(f"initializer {quoted(name)}: {error}") from error
            del graph.initializer[position]
            return {name: value}
    return {}


def _batch_axis_name(graph: onnx.GraphProto) -> str:
    """The name that the other inputs give it, since only axes with one name are tied."""
    first_axes = (axes[0] for axes in declared_axes(graph).values() if axes)
    return next((axis for axis in first_axes if isinstance(axis, str)), "batch")
