"""Recognises a model's task from its files, and loads it."""

import logging
from dataclasses import dataclass

from npu.errors import InputError, ModelError, plain, quoted
from npu.runtime.loading.task_files import PREPROCESSOR, TOKENISER, problem_of
from serving.tasks.task import Task, TaskKind, TaskSource

_log = logging.getLogger(__name__)

# The first that recognises the files is the model's. `serving.core.options.TASKS` has their names.
KINDS: tuple[TaskKind, ...] = ()


@dataclass(frozen=True)
class NoTask:
    reason: str


def load_task(name: str, source: TaskSource) -> Task | NoTask:
    """A task that cannot be loaded fails its model only if the user asked for it."""
    asked = source.options.task
    if asked == "none":
        return NoTask('its task is set to "none"')
    if not (source.files or asked):
        return NoTask(f"no {TOKENISER} or {PREPROCESSOR} came with it")
    try:
        task = _kind_of(source).load(source)
    except (ModelError, InputError) as error:
        source.resources.close()
        if asked:
            raise ModelError(f"it cannot do the task {quoted(asked)}: {error}") from error
        _log.warning("model %s serves only tensors: %s", quoted(name), plain(str(error)))
        return NoTask(plain(str(error)))
    for each in task.assumptions:
        _log.warning("model %s: %s", quoted(name), each)
    return task


def _kind_of(source: TaskSource) -> TaskKind:
    if problem := problem_of(source.files):
        raise ModelError(problem)
    asked = source.options.task
    for kind in KINDS:
        if kind.name == asked if asked else kind.recognises(source.files):
            return kind
    raise ModelError("its files describe no task that is supported")
