"""The tensors of a model that has no graph, which are whatever its configuration declares."""

from collections.abc import Sequence
from dataclasses import replace

from npu.compiler.ir.element_types import described
from npu.errors import InputError, ModelError, quoted
from npu.runtime.programs.signature import TensorInfo
from serving.core.config import ModelConfig, TensorConfig
from serving.core.interface import ModelInterface
from serving.core.tensors import ALL_DTYPES, Tensors


def declared_interface(config: ModelConfig) -> ModelInterface:
    """An optional input has no default here: it is simply absent."""
    if not (config.inputs and config.outputs):
        raise ModelError("it has no ONNX file, so its configuration must list its input and output")
    batch_axis = [None] if config.max_batch_size else []

    def infos(tensors: Sequence[TensorConfig]) -> list[TensorInfo]:
        shapes = (x.dims if x.reshape is None else x.reshape for x in tensors)
        return [
            TensorInfo(x.name, ALL_DTYPES[x.datatype], [*batch_axis, *shape])
            for x, shape in zip(tensors, shapes, strict=True)
        ]

    required = tuple(replace(each, optional=False) for each in config.inputs)
    plain = replace(config, inputs=required, batching=None)
    interface = ModelInterface(infos(config.inputs), infos(config.outputs), plain, False)
    interface.optional_inputs = {each.name for each in config.inputs if each.optional}
    return interface


def checked_inputs(interface: ModelInterface, inputs: Tensors) -> Tensors:
    """As `ModelInterface.for_model`, with the checks of names and types that a graph would make."""
    unknown = [name for name in inputs if name not in interface.inputs]
    missing = [
        x for x in interface.inputs if x not in inputs and x not in interface.optional_inputs
    ]
    if unknown or missing:
        problem = f"{'unknown' if unknown else 'missing'} input {_listed(unknown or missing)}"
        raise InputError(f"{problem}: the model takes {_listed(list(interface.inputs))}")
    for name, tensor in inputs.items():
        view = interface.inputs[name]
        if tensor.dtype != (dtype := ALL_DTYPES[view.datatype]):
            expected = described(dtype, ("?" if size == -1 else size for size in view.shape))
            got = described(tensor.dtype, tensor.shape)
            raise InputError(f"input {quoted(name)}: expected {expected}, got {got}")
    return interface.for_model(inputs)


def rows_of(interface: ModelInterface, inputs: Tensors) -> int:
    """The batch size of a request whose inputs have been checked."""
    return len(next(iter(inputs.values()))) if interface.max_batch_size and inputs else 1


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names))
