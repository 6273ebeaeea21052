"""Validates the fields of a config.pbtxt, and turns them into a ModelConfig."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from npu.errors import InputError, ModelError, quoted
from npu.isa.tile import Shape
from npu.runtime.user_files.node_lists import parse_node_list
from serving.core.config import Batching, BuiltInBackend, ModelConfig, QueuePolicy
from serving.core.options import PER_MODEL_OPTIONS, ModelOptions, OptionError
from serving.repository.config_file import ENSEMBLE, ONNX_BACKEND, TEXT_BACKEND, ConfigFile, Message
from serving.repository.schedulers import ensembles, sequences
from serving.repository.tensors import ReadLines, listed_tensors

# Reported with a max_batch_size that was inferred. It is void once that field has been edited.
INFERRED_BATCH_SIZE = "inferred_max_batch_size"
PARAMETERS = (*PER_MODEL_OPTIONS, "source", "sha256", INFERRED_BATCH_SIZE)

ENGINE = {"platform": "onnxruntime_onnx", "backend": ONNX_BACKEND}
TEXT_ENGINE = {"platform": "", "backend": TEXT_BACKEND}
ENSEMBLE_ENGINE = {"platform": ENSEMBLE, "backend": ""}
_RUNTIME = {"runtime": "libtriton_onnxruntime.so"}
_MICROSECONDS_PER_S = 1e6


def model_config(
    file: ConfigFile, name: str, read_lines: ReadLines, read_bytes: sequences.ReadBytes
) -> ModelConfig:
    _check_identity(file, name)
    _check_parameter_names(file)
    max_batch_size = _max_batch_size(file)
    is_inferred = file.parameter(INFERRED_BATCH_SIZE) == str(file.fields.max_batch_size)
    chosen = None if is_inferred else max_batch_size
    return ModelConfig(
        max_batch_size=max_batch_size,
        max_batch_size_is_inferred=is_inferred,
        is_decoupled=file.is_for_text,
        backend=_backend(file),
        steps=ensembles.steps(file),
        sequences=sequences.sequence_batching(file, read_bytes),
        inputs=listed_tensors(file, "input", read_lines),
        outputs=listed_tensors(file, "output", read_lines),
        batching=_batching(file, chosen),
        queue=_queue_policy(file),
        options=_options(file, read_lines),
        warmup_shapes=tuple(
            _warmup_shapes(file, each, chosen) for each in file.fields.model_warmup
        ),
    )


def warnings(file: ConfigFile) -> tuple[str, ...]:
    unknown_parameters = [
        file.located(f"parameter {quoted(key)} is ignored", "parameters", key)
        for key in sorted(file.fields.parameters)
        if key not in PARAMETERS and not file.is_built_in
    ]
    return (*file.ignored_fields(), *unknown_parameters)


def named_files(file: ConfigFile) -> list[str]:
    """The files in the model's folder that `model_config` reads."""
    names = [*(each.label_filename for each in file.fields.output), file.parameter("keep_fp32")]
    return [*filter(None, names), *sequences.named_files(file)]


def _check_identity(file: ConfigFile, name: str) -> None:
    if file.fields.name not in ("", name):
        cause = f"name: expected {quoted(name)}, like its folder, got {quoted(file.fields.name)}"
        raise file.error(cause, "name")
    if file.is_built_in:
        return
    own = TEXT_ENGINE if file.is_for_text else ENGINE | _RUNTIME
    for field, expected in (ENSEMBLE_ENGINE if file.is_ensemble else own).items():
        if (engine := getattr(file.fields, field)) not in ("", expected):
            cause = f"{field} {quoted(engine)} is not supported: expected {quoted(expected)}"
            raise file.error(cause, field)


def _backend(file: ConfigFile) -> BuiltInBackend | None:
    if not file.is_built_in:
        return None
    own = sorted(file.fields.parameters.keys() - PARAMETERS)
    return BuiltInBackend(file.fields.backend, {key: file.parameter(key) or "" for key in own})


def _check_parameter_names(file: ConfigFile) -> None:
    """A built-in backend checks its own."""
    for key in () if file.is_built_in else sorted(file.fields.parameters.keys() - PARAMETERS):
        if cause := misspelling(key, PARAMETERS):
            raise file.error(cause, "parameters", key)


def misspelling(key: str, names: Iterable[str]) -> str | None:
    """Triton allows any key, for backends and clients to read, so only near misses are errors."""
    for name in names:
        if _is_misspelling(key, name):
            return (
                f"unknown parameter {quoted(key)}: did you mean {quoted(name)}? "
                "If it is for another program, rename it"
            )
    return None


def _is_misspelling(key: str, name: str) -> bool:
    """The same letters in any case or order, or nearly the same."""
    typed, meant = (re.sub(r"[\W_]", "", each.lower()) for each in (key, name))
    # Typos in the first letter are rare, and other words differ there: revision, resource.
    least_similarity = 0.75 if typed[:1] == meant[0] else 0.88
    is_similar = SequenceMatcher(None, typed, meant).ratio() >= least_similarity
    return sorted(typed) == sorted(meant) or (is_similar and len(typed) <= len(meant) + 2)


def _max_batch_size(file: ConfigFile) -> int | None:
    fields = file.fields
    if not (fields.HasField("max_batch_size") or fields.input or fields.output):
        return None
    if fields.max_batch_size < 0:
        cause = f"max_batch_size: expected 0 or more, got {fields.max_batch_size}"
        raise file.error(cause, "max_batch_size")
    return int(fields.max_batch_size)


def _batching(file: ConfigFile, max_batch_size: int | None) -> Batching | None:
    """Triton's auto-complete turns it on, unless both inputs and outputs are listed."""
    is_complete = file.fields.input and file.fields.output
    if (is_complete and not file.fields.WhichOneof("scheduling_choice")) or max_batch_size == 0:
        return None
    fields = file.fields.dynamic_batching
    if file.fields.HasField("sequence_batching"):
        direct, fields = file.fields.sequence_batching.direct, file.fields.sequence_batching.oldest
        if direct.minimum_slot_utilization:
            return Batching((), direct.max_queue_delay_microseconds / _MICROSECONDS_PER_S)
    sizes = sorted(set(fields.preferred_batch_size))
    if not all(1 <= size <= (max_batch_size or size) for size in sizes):
        cause = f"preferred_batch_size: expected sizes from 1 to max_batch_size, got {sizes}"
        raise file.error(cause, "preferred_batch_size")
    return Batching(tuple(sizes), fields.max_queue_delay_microseconds / _MICROSECONDS_PER_S)


def _queue_policy(file: ConfigFile) -> QueuePolicy:
    fields = file.fields.dynamic_batching
    levels, default = fields.priority_levels, fields.default_priority_level
    if default > levels or (levels and not default):
        cause = f"default_priority_level: expected 1 to priority_levels ({levels}), got {default}"
        raise file.error(cause, "dynamic_batching", "default_priority_level")
    policy = fields.default_queue_policy
    rejects = policy.timeout_action == policy.REJECT
    timeout_s = policy.default_timeout_microseconds / _MICROSECONDS_PER_S
    overridable = policy.allow_timeout_override or not fields.HasField("default_queue_policy")
    return QueuePolicy(
        max_requests=policy.max_queue_size or None,
        timeout_s=timeout_s if timeout_s and rejects else None,
        callers_set_timeout=overridable and rejects,
        priority_levels=levels or None,
        default_priority=default or None,
    )


def _options(file: ConfigFile, read_lines: ReadLines) -> ModelOptions:
    values: dict[str, object] = {name: file.parameter(name) for name in PER_MODEL_OPTIONS}
    values["keep_fp32"] = _nodes_to_keep(file, read_lines)  # Here it names a file of nodes.
    try:
        return ModelOptions.parse(values)
    except OptionError as error:
        raise file.error(str(error), "parameters", error.option) from error


def _nodes_to_keep(file: ConfigFile, read_lines: ReadLines) -> tuple[str, ...] | None:
    if (name := file.parameter("keep_fp32")) is None:
        return None
    try:
        return parse_node_list(read_lines(name), name)
    except (ModelError, InputError) as error:
        kind = type(error) if isinstance(error, ModelError) else ModelError
        raise kind(file.located(f"keep_fp32: {error}", "parameters", "keep_fp32")) from error


def _warmup_shapes(
    file: ConfigFile, sample: Message, max_batch_size: int | None
) -> dict[str, Shape]:
    rows = max(sample.batch_size, 1)
    if max_batch_size is not None and rows > max(max_batch_size, 1):
        cause = f"model_warmup: batch_size {rows} is over max_batch_size {max_batch_size}"
        raise file.error(cause, "model_warmup", "batch_size")
    batched = sample.batch_size if max_batch_size is None else max_batch_size
    batch_axis = (rows,) if batched else ()
    shapes = {name: (*batch_axis, *sample.inputs[name].dims) for name in sorted(sample.inputs)}
    if not shapes or any(size < 1 for shape in shapes.values() for size in shape):
        raise file.error("model_warmup: expected inputs with positive dims", "model_warmup")
    return shapes
