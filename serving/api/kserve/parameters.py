"""The protocol's free-form parameters, and what the known ones mean."""

from collections.abc import Mapping, Sequence

from npu.errors import InputError, quoted
from serving.core.request import InferRequest
from serving.core.request_limits import check_parameter_count
from serving.core.tensors import Tensors
from serving.errors import UnsupportedError

Parameters = Mapping[str, object]

# Some clients always send these. An id of 0 or "" and a false flag mean that there is no sequence.
_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")


def infer_request(
    inputs: Tensors, parameters: Parameters, outputs: Sequence[tuple[str, Parameters]]
) -> InferRequest:
    """From the request's own parameters, and those of each output that it names."""
    for each in (parameters, *(own for _, own in outputs)):
        check_parameters(each)
    wanted = {name: _count(own, "classification") for name, own in outputs}
    if len(wanted) < len(outputs):
        raise InputError("expected each output to be named once")
    timeout_s = _count(parameters, "timeout") / 1e6
    return InferRequest(inputs, wanted, _count(parameters, "priority"), timeout_s)


def config_override(parameters: Parameters) -> str | None:
    """The configuration, in JSON, that a request to load a model may bring."""
    for key in parameters.keys() - {"config"}:
        raise UnsupportedError(f"parameter {quoted(key)} is not supported, nor is any upload")
    config = parameters.get("config")
    if not isinstance(config, str | None):
        raise InputError(f'parameter "config": expected text, got {type(config).__name__}')
    return config or None


def check_parameters(parameters: Parameters) -> None:
    """Refuse those that it would give a wrong answer to ignore."""
    check_parameter_count(len(parameters))
    for key, value in parameters.items():
        if (key in _SEQUENCE_PARAMETERS and value) or key.startswith("shared_memory_"):
            raise UnsupportedError(f"parameter {quoted(key)} is not supported")


def _count(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**64:
        raise InputError(f'parameter "{key}": expected a count, got {quoted(value)}')
    return value
