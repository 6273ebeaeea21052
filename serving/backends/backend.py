"""A built-in backend is a task with no graph of its own, which is called with tensors."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from npu.errors import ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from serving.core.interface import ModelInterface, TensorMetadata
from serving.core.tensors import BYTES, Tensors
from serving.tasks.task import GraphPlacer, Task

FLOATS = {"FP16": DType.FP16, "FP32": DType.FP32}  # By the protocol's names.


@dataclass(frozen=True)
class BackendSource(GraphPlacer):
    """`interface` has the tensors of the user's configuration, each with its `model_shape`.

    `parameters` and `files` have those of its kind's that the user gave.
    """

    interface: ModelInterface
    parameters: Mapping[str, str]
    files: Mapping[str, bytes]

    def encoded_input(self) -> TensorMetadata:
        """Its one input, for a backend that takes whole files. See `encoded_files`."""
        first, *others = self.interface.inputs.values()
        is_row = len(first.model_shape) == 1 + bool(self.interface.max_batch_size)
        if others or not (first.datatype == BYTES or (first.datatype == "UINT8" and is_row)):
            raise ModelError(
                f"input {quoted((others or [first])[0].name)}: expected just one input, either "
                "TYPE_STRING or else TYPE_UINT8 with dims [-1]"
            )
        return first


class Backend(Task):
    """Its model counts its requests, so the `TaskHost` that it starts with counts nothing."""

    @abstractmethod
    async def run(self, inputs: Tensors) -> tuple[Tensors, HeldCluster | None]:
        """Every output, and the NPC cluster that made them, or None if the host did.

        The inputs have been checked against the configuration, and the outputs will be.
        """


@dataclass(frozen=True)
class BackendKind:
    """`load` blocks, and raises ModelError if it cannot give what the configuration declares."""

    name: str
    load: Callable[[BackendSource], Backend]
    parameters: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # Text files that it reads from its version's folder.


def encoded_files(tensor: Array) -> list[bytes]:
    """Each element of a BYTES tensor or, as DALI takes them, each row of a UINT8 one."""
    if tensor.dtype.hasobject:
        return list(tensor.flat)
    return [row.tobytes() for row in tensor] if tensor.ndim > 1 else [tensor.tobytes()]
