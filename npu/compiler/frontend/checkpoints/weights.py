"""A checkpoint's tensors as constants. An architecture must account for every one of them."""

import re
from collections.abc import Mapping

import numpy as np

from npu.compiler.frontend.checkpoints.safetensors import StoredTensor
from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import Lazy, Tensor, same_bits, whole
from npu.compiler.ir.constants.narrow import narrow_floats
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Constant
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array, DType

_HEAD = "lm_head.weight"


class Weights:
    """Names are without the base model's `prefix`, such as `model.`, which a file may omit too."""

    def __init__(self, tensors: Mapping[str, StoredTensor], prefix: str) -> None:
        self._left: dict[str, StoredTensor] = {}
        for name, tensor in tensors.items():
            if (other := self._left.setdefault(name.removeprefix(prefix), tensor)) is not tensor:
                raise ModelError(f"the checkpoint has both {quoted(other.name)} and {quoted(name)}")
        self._prefix = prefix if any(name.startswith(prefix) for name in tensors) else ""

    def take(self, name: str, *shape: int) -> Tensor:
        """In the type that it is stored in."""
        if (tensor := self._left.pop(name, None)) is None:
            full_name = name if name == _HEAD else self._prefix + name
            raise ModelError(
                f"the checkpoint has no tensor {quoted(full_name)}, which its config.json calls for"
            )
        if tensor.shape != shape:
            raise ModelError(
                f"the tensor {quoted(tensor.name)} is {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        return tensor.elements()

    def vector(self, name: str, length: int) -> Array:
        return whole(self.take(name, length)).astype(np.float32)

    def embeddings(self, name: str, *shape: int, tied: bool) -> tuple[Tensor, Tensor]:
        """The table of this name, and the output matrix: one object, if they are tied.

        As in transformers, either may stand for a tied pair, and a pair that differs is not tied.
        """
        if tied and _HEAD not in self._left:
            return (table := self.take(name, *shape)), table
        if tied and name not in self._left:
            return (head := self.take(_HEAD, *shape)), head
        table, head = self.take(name, *shape), self.take(_HEAD, *shape)
        return table, table if tied and same_bits(table, head) else head

    def skip(self, pattern: str) -> None:
        """Pass over buffers that old releases of transformers saved, and that it now computes."""
        self._left = {k: v for k, v in self._left.items() if not re.fullmatch(pattern, k)}

    def check_all_taken(self) -> None:
        if names := sorted(each.name for each in self._left.values()):
            others = f" and {len(names) - 1} more" if names[1:] else ""
            raise ModelError(
                f"the checkpoint has the tensor {quoted(names[0])}{others}, "
                "which its config.json does not call for"
            )


def stacked(matrices: list[Tensor]) -> Tensor:
    """The rows of each in turn: in their own type if they agree on it, and otherwise in FP32."""
    if len({each.dtype for each in matrices}) > 1:
        matrices = [lazy_ops.converted(each, DType.FP32.numpy) for each in matrices]
    return lazy_ops.concatenated(matrices, 0) if matrices[1:] else matrices[0]


def constant(matrix: Tensor, origin: str) -> Node:
    """An FP32 constant. If the matrix is BF16 or FP16, it is stored so."""
    lazy = matrix if isinstance(matrix, Lazy) else Lazy.of(matrix)
    value = lazy if lazy.dtype == np.float16 else narrow_floats(lazy)
    return Node.make(Constant(value, DType.FP32), (), origin)
