"""An ensemble's steps, and the flow of tensors between them."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from npu.errors import quoted
from serving.core.config import MAX_ENSEMBLE_STEPS, EnsembleStep
from serving.core.options import PER_MODEL_OPTIONS
from serving.repository.config_file import ConfigFile, Message

_SECTION = "ensemble_scheduling"
_NEWEST = -1


def steps(file: ConfigFile) -> tuple[EnsembleStep, ...]:
    """Each after those that feed it. There are none if the model is no ensemble."""
    if not file.is_ensemble:
        return ()
    listed = file.fields.ensemble_scheduling.step
    if not 0 < len(listed) <= MAX_ENSEMBLE_STEPS:
        cause = f"{_SECTION}: expected 1 to {MAX_ENSEMBLE_STEPS} steps, got {len(listed)}"
        raise file.error(cause, _SECTION)
    _check_no_settings_of_a_graph(file)
    found = [_step(file, each) for each in listed]
    return _in_order(file, found, _producers(file, found))


def _check_no_settings_of_a_graph(file: ConfigFile) -> None:
    given = [key for key in (*PER_MODEL_OPTIONS, "source") if file.parameter(key) is not None]
    for name in (*given, *(["model_warmup"] if file.fields.model_warmup else [])):
        raise file.error(f"{name} does not apply to an ensemble; set it on a member", name)


def _step(file: ConfigFile, fields: Message) -> EnsembleStep:
    version = fields.model_version if fields.HasField("model_version") else _NEWEST
    step = EnsembleStep(
        fields.model_name,
        "" if version == _NEWEST else str(version),
        dict(sorted(fields.input_map.items())),
        dict(sorted(fields.output_map.items())),
    )
    if not step.model:
        raise file.error("a step has no model_name", _SECTION)
    if version < _NEWEST:
        problem = f"model_version: expected a version, or -1 for the newest, got {version}"
    elif not step.outputs:
        problem = "it has no output_map"
    else:
        return step
    raise file.error(f"step {quoted(step.model)}: {problem}", _SECTION, step.model)


def _producers(file: ConfigFile, found: Sequence[EnsembleStep]) -> dict[str, int]:
    """The position of the step that gives each tensor."""
    inputs = {each.name for each in file.fields.input}
    producers: dict[str, int] = {}
    for position, step in enumerate(found):
        for tensor in step.outputs.values():
            if tensor in inputs or tensor in producers:
                other = "an input" if tensor in inputs else "given twice"
                cause = f"step {quoted(step.model)}: it gives {quoted(tensor)}, which is {other}"
                raise file.error(cause, _SECTION, step.model, tensor)
            producers[tensor] = position
    for step in found:
        for tensor in (x for x in step.inputs.values() if x not in producers and x not in inputs):
            cause = (
                f"step {quoted(step.model)}: it takes {quoted(tensor)}, which is neither an input "
                "of the ensemble nor given by a step"
            )
            raise file.error(cause, _SECTION, step.model, tensor)
    for name in (each.name for each in file.fields.output if each.name not in producers):
        raise file.error(f"output {quoted(name)}: no step gives it", "output", name)
    return producers


def _in_order(
    file: ConfigFile, found: Sequence[EnsembleStep], producers: dict[str, int]
) -> tuple[EnsembleStep, ...]:
    feeders = {
        position: [producers[x] for x in step.inputs.values() if x in producers]
        for position, step in enumerate(found)
    }
    try:
        return tuple(found[position] for position in TopologicalSorter(feeders).static_order())
    except CycleError as error:
        cycle = " -> ".join(quoted(found[position].model) for position in error.args[1])
        raise file.error(f"the steps form a cycle: {cycle}", _SECTION) from None
