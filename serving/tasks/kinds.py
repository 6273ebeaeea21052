"""Recognises a model's task from its files, and loads it."""

import logging
from dataclasses import dataclass

from npu.errors import (
    CardFaultError,
    DeviceFullError,
    HostMemoryError,
    ModelError,
    NpuError,
    RunCancelledError,
    WorkerError,
    plain,
    quoted,
)
from npu.runtime.loading.task_files import PREPROCESSOR, TOKENISER, problem_of
from serving.tasks.images import IMAGE_CLASSIFICATION
from serving.tasks.task import Task, TaskKind, TaskSource
from serving.tasks.text import TEXT_KINDS
from serving.tasks.transcription import TRANSCRIPTION

_log = logging.getLogger(__name__)

# The first that recognises the files is the model's. `serving.core.options.TASKS` has their names.
KINDS: tuple[TaskKind, ...] = (TRANSCRIPTION, IMAGE_CLASSIFICATION, *TEXT_KINDS)

_OPTIONS = ("pooling", "normalise", "max_length")
# Another attempt or another node may succeed, so these do not leave a model without its task.
_PASSING = (CardFaultError, RunCancelledError, WorkerError)
_NO_ROOM = (DeviceFullError, HostMemoryError)


@dataclass(frozen=True)
class NoTask:
    reason: str


def load_task(name: str, source: TaskSource) -> Task | NoTask:
    """A task that its files do not allow fails its model only if the user asked for it."""
    if source.options.task == "none":
        return NoTask('its task is set to "none"')
    chosen = [each for each in _OPTIONS if getattr(source.options, each) is not None]
    is_asked_for = source.options.task or chosen
    if not (source.files or is_asked_for):
        return NoTask(f"no {TOKENISER} or {PREPROCESSOR} came with it")
    try:
        kind = _kind_of(source)
        if unused := [each for each in chosen if each not in kind.options]:
            raise ModelError(f"{unused[0]} does not apply to {kind.name}; leave it out")
        task = kind.load(source)
    except _PASSING:
        raise
    except _NO_ROOM as error:
        advice = 'to serve only its tensors, set its task to "none"'
        raise type(error)(f"there is no room for its task ({advice}): {error}") from error
    except NpuError as error:
        source.resources.close()
        if is_asked_for:
            raise ModelError(f"its task cannot be loaded: {error}") from error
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
    raise ModelError("its files describe no task that is supported; if it has one, set its task")
