"""Where a model's prompts are tokenised, and which field a refusal is about."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

from npu.errors import InputError, PromptTooLongError, quoted
from npu.generation.settings import SettingError
from serving.api.converter import Converter
from serving.engines.generation.generator import Generator
from serving.errors import ParameterError
from serving.models.served import ServedModel

_Result = TypeVar("_Result")

# One for each model, so that a slow chat template delays no other. It ends with its model.
_threads: WeakKeyDictionary[Generator, Converter] = WeakKeyDictionary()


def generator_of(model: ServedModel) -> Generator:
    if model.generator is None:
        advice = "send tensors to /v2/models/NAME/infer"
        if model.task and not model.config.backend:
            advice = f"its task is {model.task.name}"
        raise unsuitable(model, f"is not a language model; {advice}")
    return model.generator


def unsuitable(model: ServedModel, problem: str) -> ParameterError:
    return ParameterError(f"model {quoted(model.name)} {problem}", "model", "model_not_supported")


async def tokenising(generator: Generator, work: Callable[[], _Result]) -> _Result:
    """On a thread, since even a short prompt waits for the tokeniser's process."""
    if generator not in _threads:
        _threads[generator] = Converter("tokeniser")
    return await _threads[generator].run(True, work)


@contextmanager
def naming_fields(prompt: str, max_tokens: str = "max_tokens") -> Iterator[None]:
    """Say which field the engine's or the tokeniser's refusal is about, by its name in this API."""
    try:
        yield
    except SettingError as error:
        param = max_tokens if error.name == "max_tokens" else error.name
        raise ParameterError(str(error), param, "invalid_value") from None
    except PromptTooLongError as error:
        raise ParameterError(str(error), prompt, "context_length_exceeded") from None
    except InputError as error:
        raise ParameterError(str(error), prompt, "invalid_value") from None
