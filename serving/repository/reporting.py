"""A model's configuration as callers get it: what was written, completed with what was inferred.

Loading the result back changes nothing, neither in the model's behaviour nor in the next report.
"""

from collections.abc import Iterable
from typing import Any

from serving.core.interface import ModelInterface, TensorMetadata
from serving.core.tensors import BYTES
from serving.repository.config import ENGINE, ENSEMBLE_ENGINE, INFERRED_BATCH_SIZE, TEXT_ENGINE
from serving.repository.config_file import OWN_INSTANCE_GROUP, ConfigFile, Message
from serving.repository.spec import ModelSpec
from serving.repository.versions import redacted


def written_fields(file: ConfigFile) -> dict[str, Any]:
    """Without a source's secret, and the server's folders that accelerators were to cache in."""
    fields = file.as_json()
    if source := fields["parameters"].get("source"):
        source["string_value"] = redacted(source["string_value"])
    accelerators = fields.get("optimization", {}).get("execution_accelerators", {})
    for settings in (each["parameters"] for kind in accelerators.values() for each in kind):
        settings |= {key: "<path>" for key, value in settings.items() if value.startswith("/")}
    return fields


def reported_config(
    spec: ModelSpec, interface: ModelInterface, is_language_model: bool = False
) -> dict[str, Any]:
    """Triton's ModelConfig in JSON's form, which protobuf's constructors take too."""
    decoupled = {"model_transaction_policy": {"decoupled": True}}
    engine = {**TEXT_ENGINE, **decoupled} if is_language_model else ENGINE
    if spec.config.backend or spec.config.steps:
        engine = {**ENSEMBLE_ENGINE} if spec.config.steps else {}
    file = ConfigFile.of({**spec.written, "name": spec.name, **engine})
    fields, config = file.fields, spec.config
    fields.max_batch_size = interface.max_batch_size
    if config.max_batch_size is None or config.max_batch_size_is_inferred:
        fields.parameters[INFERRED_BATCH_SIZE].string_value = str(interface.max_batch_size)
    else:
        fields.parameters.pop(INFERRED_BATCH_SIZE, None)
    first_axis = 1 if interface.max_batch_size else 0
    _add_unlisted(fields.input, interface.inputs.values(), first_axis)
    for each in fields.input:
        each.optional = each.name in interface.optional_inputs
    _add_unlisted(fields.output, interface.outputs.values(), first_axis)
    if interface.batching and config.batching and not fields.WhichOneof("scheduling_choice"):
        batching = fields.dynamic_batching
        batching.preferred_batch_size.extend(config.batching.preferred_sizes)
        batching.max_queue_delay_microseconds = round(config.batching.max_delay_s * 1e6)
    if not fields.version_policy.ListFields():
        fields.version_policy.latest.num_versions = 1
    for step in fields.ensemble_scheduling.step:
        step.model_version = step.model_version if step.HasField("model_version") else -1
    if not (fields.instance_group or config.steps):
        fields.instance_group.add(**OWN_INSTANCE_GROUP)
    return file.as_json()


def _add_unlisted(listed: Message, tensors: Iterable[TensorMetadata], first_axis: int) -> None:
    names = {each.name for each in listed}
    for each in (x for x in tensors if x.name not in names):
        data_type = "TYPE_STRING" if each.datatype == BYTES else f"TYPE_{each.datatype}"
        listed.add(name=each.name, data_type=data_type, dims=each.shape[first_axis:])
