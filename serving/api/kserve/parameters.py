"""The protocol's free-form parameters, and what the known ones mean."""

from collections.abc import Mapping, Sequence

from npu.errors import InputError, quoted
from serving.core.request import InferRequest, SequenceRequest
from serving.core.request_limits import check_parameter_count
from serving.core.tensors import Tensors
from serving.errors import UnsupportedError

Parameters = Mapping[str, object]

SEQUENCE_ID = "sequence_id"
_SEQUENCE_PARAMETERS = (SEQUENCE_ID, "sequence_start", "sequence_end")
MAX_SEQUENCE_ID_CHARACTERS = 256


def infer_request(
    inputs: Tensors, parameters: Parameters, outputs: Sequence[tuple[str, Parameters]]
) -> InferRequest:
    """From the request's own parameters, and those of each output that it names."""
    check_parameters(parameters, is_of_tensor=False)
    for _, own in outputs:
        check_parameters(own)
    wanted = {name: _count(own, "classification") for name, own in outputs}
    if len(wanted) < len(outputs):
        raise InputError("expected each output to be named once")
    timeout_s = _count(parameters, "timeout") / 1e6
    priority = _count(parameters, "priority")
    return InferRequest(inputs, wanted, priority, timeout_s, sequence_request(parameters))


def sequence_request(parameters: Parameters) -> SequenceRequest | None:
    """Some clients always send these. An id of 0 or "" and false flags mean no sequence."""
    if not any(map(parameters.get, _SEQUENCE_PARAMETERS)):
        return None
    name = parameters.get(SEQUENCE_ID)
    if isinstance(name, str) and len(name) > MAX_SEQUENCE_ID_CHARACTERS:
        raise InputError(
            f'parameter "{SEQUENCE_ID}": expected at most {MAX_SEQUENCE_ID_CHARACTERS} '
            f"characters, got {len(name)}"
        )
    start, end = (flag(parameters, key, default=False) for key in _SEQUENCE_PARAMETERS[1:])
    name = name if isinstance(name, str) else _count(parameters, SEQUENCE_ID)
    return SequenceRequest(name, start, end)


def flag(parameters: Parameters, key: str, *, default: bool) -> bool:
    value = parameters.get(key, default)
    if not isinstance(value, bool):
        raise InputError(f'parameter "{key}": expected true or false, got {quoted(value)}')
    return value


def config_override(parameters: Parameters) -> str | None:
    """The configuration, in JSON, that a request to load a model may bring."""
    for key in parameters.keys() - {"config"}:
        raise UnsupportedError(f"parameter {quoted(key)} is not supported, nor is any upload")
    config = parameters.get("config")
    if not isinstance(config, str | None):
        raise InputError(f'parameter "config": expected text, got {type(config).__name__}')
    return config or None


def unloads_members(parameters: Parameters) -> bool:
    return flag(parameters, "unload_dependents", default=False)


def check_parameters(parameters: Parameters, *, is_of_tensor: bool = True) -> None:
    """Refuse those that it would give a wrong answer to ignore."""
    check_parameter_count(len(parameters))
    for key, value in parameters.items():
        if key.startswith("shared_memory_"):
            raise UnsupportedError(f"parameter {quoted(key)} is not supported")
        if is_of_tensor and key in _SEQUENCE_PARAMETERS and value:
            raise UnsupportedError(f"parameter {quoted(key)} is not supported on a tensor")


def _count(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**64:
        raise InputError(f'parameter "{key}": expected a count, got {quoted(value)}')
    return value
