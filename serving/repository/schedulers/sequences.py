"""A stateful model's control inputs and implicit state."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from npu.errors import ModelError, quoted
from npu.hardware.spec import MIB, format_size
from serving.core.config import Control, ControlInput, SequenceBatching, StateConfig
from serving.core.interface import compatible
from serving.core.tensors import ALL_DTYPES, BYTES, MAX_RANK
from serving.repository.config_file import ConfigFile, Message
from serving.repository.tensors import datatype_of, shape_of

# A file of the model's folder, which must have exactly this size.
ReadBytes = Callable[[str, int], bytes]

DEFAULT_MAX_SEQUENCES = 1024
MAX_SEQUENCES = 65_536
MAX_INITIAL_STATE_BYTES = 256 * MIB

_SECTION = "sequence_batching"
_DEFAULT_IDLE_MICROSECONDS = 1_000_000
_FOLDER = "initial_state"
_FLAG_TYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", BYTES)


def sequence_batching(file: ConfigFile, read_bytes: ReadBytes) -> SequenceBatching | None:
    if not file.fields.HasField(_SECTION):
        return None
    if file.is_built_in or file.is_for_text:
        raise file.error(f"{_SECTION} applies only to an ONNX model", _SECTION)
    fields, controls, states = file.fields.sequence_batching, [], []
    for each in fields.control_input:
        with _about(file, "control_input", each.name):
            controls.append(_control(each))
    room_bytes = MAX_INITIAL_STATE_BYTES
    for each in fields.state:
        with _about(file, "state", each.input_name):
            states.append(state := _state(each, read_bytes, room_bytes))
            room_bytes -= math.prod(state.initial_dims) * ALL_DTYPES[state.datatype].itemsize
    _check_once(file, "the control", [each.kind.value for each in controls])
    _check_once(file, "the state output", [each.output_name for each in states])
    fed = [*(each.name for each in controls), *(each.input_name for each in states)]
    _check_once(file, "the input", [*dict.fromkeys(x.name for x in file.fields.input), *fed])
    limit = fields.oldest.max_candidate_sequences
    if not 0 <= limit <= MAX_SEQUENCES:
        cause = f"max_candidate_sequences: expected at most {MAX_SEQUENCES}, got {limit}"
        raise file.error(cause, "max_candidate_sequences")
    idle_s = (fields.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS) / 1e6
    return SequenceBatching(idle_s, limit or DEFAULT_MAX_SEQUENCES, tuple(controls), tuple(states))


def named_files(file: ConfigFile) -> list[str]:
    initial = (
        each for state in file.fields.sequence_batching.state for each in state.initial_state
    )
    return [f"{_FOLDER}/{each.data_file}" for each in initial if each.data_file]


@contextmanager
def _about(file: ConfigFile, field: str, name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        cause = f"{field} {quoted(name)}: {error}"
        raise type(error)(file.located(cause, _SECTION, field, name)) from error


def _check_once(file: ConfigFile, what: str, names: list[str]) -> None:
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise file.error(f"{_SECTION}: {what} {quoted(name)} is listed twice", _SECTION, name)


def _control(fields: Message) -> ControlInput:
    if len(fields.control) != 1:
        raise ModelError(f"expected one control, got {len(fields.control)}")
    (control,) = fields.control
    if control.kind not in control.Kind.values():
        raise ModelError(f"there is no kind {control.kind}")
    kind = Control(control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_"))
    given = [name for name in _FLAG_TYPES if getattr(control, name)]
    if kind is Control.CORRID:
        if given or datatype_of(control) not in _ID_TYPES:
            raise ModelError("expected only a data_type: an integer of 32 or 64 bits, or a string")
        return ControlInput(fields.name, kind, datatype_of(control))
    if len(given) != 1 or len(values := getattr(control, given[0])) != 2:
        raise ModelError(f"expected two values in one of {', '.join(_FLAG_TYPES)}")
    return ControlInput(fields.name, kind, _FLAG_TYPES[given[0]], tuple(values))


def _state(fields: Message, read_bytes: ReadBytes, room_bytes: int) -> StateConfig:
    datatype, dims = datatype_of(fields), shape_of("dims", fields.dims)
    if datatype == BYTES:
        raise ModelError("a state is kept in DDR, which holds no strings")
    if len(dims) >= MAX_RANK:
        raise ModelError(f"expected fewer than {MAX_RANK} dims, got {len(dims)}")
    if len(fields.initial_state) > 1:
        raise ModelError(f"expected at most one initial_state, got {len(fields.initial_state)}")
    first_dims, name = tuple(map(abs, dims)), ""
    for initial in fields.initial_state:
        first_dims, name = tuple(initial.dims), initial.data_file
        is_shape = min(first_dims, default=0) >= 0 and compatible(first_dims, dims)
        if datatype_of(initial) != datatype or not is_shape:
            raise ModelError(
                f"expected an initial_state of {datatype} {list(dims)} with no -1, "
                f"got {datatype_of(initial)} {list(first_dims)}"
            )
        if not (name or initial.HasField("zero_data")):
            raise ModelError("expected zero_data or a data_file in its initial_state")
    item_bytes = ALL_DTYPES[datatype].itemsize
    if math.prod(filter(None, first_dims)) * item_bytes > room_bytes:
        limit = format_size(MAX_INITIAL_STATE_BYTES)
        raise ModelError(f"expected a sequence to start with at most {limit} of state, got more")
    data = read_bytes(f"{_FOLDER}/{name}", math.prod(first_dims) * item_bytes) if name else None
    return StateConfig(fields.input_name, fields.output_name, datatype, dims, first_dims, data)
