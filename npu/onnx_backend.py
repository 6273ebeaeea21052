"""An `onnx.backend` implementation that runs on the card in FP32, for ONNX's backend tests."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from npu.errors import InputError, quoted
from npu.runtime.eager.operators import model_of_node
from npu.runtime.session import InferenceSession

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping, a list in the model's order, or the only input."""
        session = self._session
        if not isinstance(inputs, Mapping):
            names = [info.name for info in session.get_inputs()]
            tensors = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(tensors) != len(names):
                raise InputError(f"expected {len(names)} inputs, got {len(tensors)}")
            inputs = dict(zip(names, tensors, strict=True))
        named = namedtupledict("Outputs", [info.name for info in session.get_outputs()])
        return tuple.__new__(named, session.run(None, inputs))


class _Card(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ONNX knows only CPU and CUDA, and the card's tensors are in the host's memory."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        if not cls.supports_device(device):
            raise InputError(f'expected the device "CPU", got {quoted(device)}')
        return _Prepared(InferenceSession(model, "fp32"))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else the newest."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = model_of_node(node, opset, arrays, {})
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device).run(arrays)


is_compatible, supports_device = _Card.is_compatible, _Card.supports_device
prepare, run_model, run_node = _Card.prepare, _Card.run_model, _Card.run_node
