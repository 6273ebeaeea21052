"""The syntax of a model's configuration, as config.pbtxt or as JSON, and the fields it may have."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, Self, TypeAlias

from google.protobuf import json_format, text_format
from google.protobuf.descriptor import FieldDescriptor

from daemonkit.descriptors import Descriptors
from npu.errors import ModelError, quoted
from serving.telemetry.redaction import without_credentials

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any

_SCHEMA = Descriptors(files(__package__) / "model_config.binpb")
_MODEL_CONFIG = _SCHEMA.message("ModelConfig")

# What Triton calls the backend of a language model, which alone is decoupled.
TEXT_BACKEND = "vllm"
ONNX_BACKEND = "onnxruntime"
ENSEMBLE = "ensemble"  # A platform.

# Without these the model would give other answers than its author meant.
REFUSED_FIELDS = {
    "iterative_sequence": "an ONNX model cannot ask to be run again",
    "model_namespace": "there is one repository, with one model of each name",
    "decoupled": f'only a language model, with the backend "{TEXT_BACKEND}", has several responses',
    "batch_input": "a batch holds only requests of equal shapes",
    "batch_output": "a batch holds only requests of equal shapes",
    "allow_ragged_batch": "a batch holds only requests of equal shapes",
    "is_shape_tensor": "it is a notion of TensorRT",
    "is_non_linear_format_io": "it is a notion of TensorRT",
    "model_operations": "custom operators come inside a .stcm file, from `stc compile --kernels`",
}

IGNORED_FIELDS = {
    "instance_group": "the model runs on every NPC cluster that the daemon holds",
    "optimization": "the card's compiler has no such settings",
    "cc_model_filenames": "it chooses between GPUs",
    "response_cache": "every request is run",
    "metric_tags": "all models have the same metrics",
    "model_metrics": "all models have the same metrics",
    "preserve_ordering": "each response is sent when it is ready",
    "priority_queue_policy": "default_queue_policy holds for every priority",
    "use_same_buffer_for_input_output": "a state is replaced only once its request has succeeded",
    "use_growable_memory": "a state takes as much DDR as it needs",
    "max_inflight_requests": "each member has its own queue",
    "timeout_action": "rather than be delayed, requests wait in order with no time limit",
}


# Reported for a model that has no instance_group, so it loads back without a warning.
OWN_INSTANCE_GROUP = {"kind": "KIND_MODEL", "count": 1}


@dataclass(frozen=True)
class ConfigFile:
    """`origin` is the file's name in error messages."""

    origin: str
    text: str
    fields: Message = field(default_factory=_MODEL_CONFIG)

    @classmethod
    def from_pbtxt(cls, origin: str, text: str) -> Self:
        file = cls(origin, text)
        try:
            text_format.Parse(text, file.fields)
        except text_format.ParseError as error:
            file._check_supported()
            line = f":{error.GetLine()}" if error.GetLine() else ""
            raise ModelError(f"{origin}{line}: {_cause(error, text)}") from error
        file._check_supported()
        return file

    @classmethod
    def from_json(cls, origin: str, text: str) -> Self:
        text = text.removeprefix("\ufeff")
        file = cls(origin, text)
        if not text.lstrip().startswith("{"):
            raise ModelError(f"{origin}: expected a JSON object")
        try:
            json_format.Parse(text, file.fields)
        except json_format.ParseError as error:
            file._check_supported()
            raise ModelError(f"{origin}: {_cause(error, text)}") from error
        file._check_supported()
        return file

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `as_json`."""
        return cls("", "", _MODEL_CONFIG(**fields))

    @property
    def is_for_text(self) -> bool:
        return bool(self.fields.backend == TEXT_BACKEND)

    @property
    def is_built_in(self) -> bool:
        """Whether it names a backend that needs no graph. The loader knows which there are."""
        name = self.fields.backend
        return (
            name.isidentifier()
            and name not in (ONNX_BACKEND, TEXT_BACKEND)
            and not self.is_ensemble
        )

    @property
    def is_ensemble(self) -> bool:
        return bool(self.fields.platform == ENSEMBLE or self.fields.HasField("ensemble_scheduling"))

    def as_json(self) -> dict[str, Any]:
        """As Triton prints it. Protobuf's own printer would write 64-bit numbers as text."""
        return _json_of_message(self.fields)

    def parameter(self, key: str) -> str | None:
        parameters = self.fields.parameters
        return parameters[key].string_value if key in parameters else None

    def error(self, cause: str, *words: str) -> ModelError:
        return ModelError(self.located(cause, *words))

    def located(self, cause: str, *words: str) -> str:
        """Prefix `cause` with the line that is found by searching for each word in turn."""
        return f"{self._location(*words)}: {without_credentials(cause)}"

    def ignored_fields(self) -> list[str]:
        is_own = (
            self.fields.instance_group
            == _MODEL_CONFIG(instance_group=[OWN_INSTANCE_GROUP]).instance_group
        )
        return [
            self.located(f"{name} is ignored: {IGNORED_FIELDS[name]}", name)
            for name in dict.fromkeys(_names_in_use(self.fields))
            if name in IGNORED_FIELDS and not (name == "instance_group" and is_own)
        ]

    def _check_supported(self) -> None:
        never_batches = self.is_built_in or self.is_ensemble
        allowed = {"decoupled": self.is_for_text, "allow_ragged_batch": never_batches}
        for name in _names_in_use(self.fields):
            if name in REFUSED_FIELDS and not allowed.get(name):
                raise self.error(f"{name} is not supported: {REFUSED_FIELDS[name]}", name)

    def _location(self, *words: str) -> str:
        # Protobuf's parsers keep no positions.
        code = re.sub(r"#.*", "", self.text)
        position = 0
        for word in words:
            if found := re.compile(rf"(?<!\w){re.escape(word)}(?!\w)").search(code, position):
                position = found.end()
        line = code.count("\n", 0, position) + 1
        return f"{self.origin}:{line}" if position else self.origin


def _json_of_message(message: Message) -> dict[str, Any]:
    """Zero values are present, and only messages and choices that are not set are left out."""
    return {
        each.name: _json_of_field(each, getattr(message, each.name))
        for each in message.DESCRIPTOR.fields
        if not each.has_presence or message.HasField(each.name)
    }


def _json_of_field(field: FieldDescriptor, value: Any) -> object:
    if field.message_type and field.message_type.GetOptions().map_entry:
        values = field.message_type.fields_by_name["value"]
        return {key: _json_of_value(values, value[key]) for key in sorted(value)}
    if field.is_repeated:
        return [_json_of_value(field, each) for each in value]
    return _json_of_value(field, value)


def _json_of_value(field: FieldDescriptor, value: Any) -> object:
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return _json_of_message(value) if field.message_type else value


def _names_in_use(message: Message) -> Iterator[str]:
    """The fields that are set, at any depth but within maps and ignored fields."""
    for descriptor, value in message.ListFields():
        yield descriptor.name
        kind = descriptor.message_type
        if kind and not kind.GetOptions().map_entry and descriptor.name not in IGNORED_FIELDS:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _names_in_use(child)


def _cause(error: Exception, text: str) -> str:
    """Protobuf's complaint, without its position and the names of our own message types."""
    # It quotes the line, or any one token of it, and a broken address falls into many tokens.
    if isinstance(error, text_format.ParseError) and _may_hold_a_secret(text, error.GetLine()):
        return (
            f"syntax error at column {error.GetColumn()}; the line is not shown, since it may have "
            'a signed address. Expected the form parameters { key: "source" value { string_value: '
            '"ADDRESS" } }'
        )
    message = without_credentials(str(error))
    if unknown := re.search(r'has no field named "?([^"\s]+?)(?:"|\.?$)', message):
        return f"unknown field {quoted(unknown[1])}"
    cause = re.sub(r"^\d+:\d+ : |inference\.", "", message).partition("\n")[0]
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cause)


def _may_hold_a_secret(text: str, line_number: int | None) -> bool:
    """Whether a line has an address, or the rest of one that was split over several lines."""
    *earlier, line = text.split("\n")[:line_number]
    in_this_block = re.sub(r"(?<!\S)#.*", "", "\n".join(earlier)).rpartition("}")[2]
    return "://" in line or "://" in in_this_block
