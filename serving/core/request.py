"""An inference request, as every adapter hands it to a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from serving.core.tensors import Tensors


@dataclass(frozen=True)
class InferRequest:
    """`outputs` maps each wanted output to its count of classes, or 0 for the tensor itself.

    No outputs means all of them. A priority or timeout of 0 means the model's default.
    """

    inputs: Tensors
    outputs: Mapping[str, int] = field(default_factory=dict)
    priority: int = 0
    timeout_s: float = 0.0
