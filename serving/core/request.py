"""An inference request, as every transport hands it to the core."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from npu.errors import InputError, quoted
from serving.core.request_limits import check_parameter_count
from serving.core.tensors import Tensors
from serving.errors import UnsupportedError

Parameters = Mapping[str, object]

# To ignore a parameter that starts like this would be to answer another question.
_UNSUPPORTED_PARAMETERS = ("sequence_", "shared_memory_")


@dataclass(frozen=True)
class InferRequest:
    """`outputs` maps each wanted output to its count of classes, or 0 for the tensor itself.

    No outputs means all of them. A priority or timeout of 0 means the model's default.
    """

    inputs: Tensors
    outputs: Mapping[str, int] = field(default_factory=dict)
    priority: int = 0
    timeout_s: float = 0.0

    @classmethod
    def of(
        cls, inputs: Tensors, parameters: Parameters, outputs: Sequence[tuple[str, Parameters]]
    ) -> "InferRequest":
        """From the protocol's parameters: the request's own, and those of each output."""
        for each in (parameters, *(own for _, own in outputs)):
            check_parameters(each)
        wanted = {name: _count(own, "classification") for name, own in outputs}
        if len(wanted) < len(outputs):
            raise InputError("expected each output to be named once")
        timeout_s = _count(parameters, "timeout") / 1e6
        return cls(inputs, wanted, _count(parameters, "priority"), timeout_s)


def check_parameters(parameters: Parameters) -> None:
    check_parameter_count(len(parameters))
    for key in parameters:
        if key.startswith(_UNSUPPORTED_PARAMETERS):
            raise UnsupportedError(f"parameter {quoted(key)} is not supported")


def _count(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**64:
        raise InputError(f'parameter "{key}": expected a count, got {quoted(value)}')
    return value
