"""Checks a request's sampling settings, and fills in the model's own."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from npu.errors import InputError, ModelError
from npu.generation.requests import Sampling
from npu.tokenising.checks import unicode_problem
from npu.tokenising.model_files import Files, json_object

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_BIAS = 100


class SettingError(InputError):
    """A setting of a request is out of range. `name` is its field of `Sampling`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class _Range(NamedTuple):
    kind: type
    lowest: float
    highest: float
    words: str

    def holds(self, value: Any) -> bool:
        is_number = isinstance(value, self.kind) and not isinstance(value, bool)
        return is_number and self.lowest <= value <= self.highest


_COUNT = _Range(Integral, 0, math.inf, "a whole number, 0 or more")
_LOGPROBS = _Range(Integral, 0, MAX_LOGPROBS, f"a whole number from 0 to {MAX_LOGPROBS}")
_PENALTY = _Range(Real, -2, 2, "a number from -2 to 2")
_BIAS = _Range(Real, -MAX_BIAS, MAX_BIAS, f"a number from -{MAX_BIAS} to {MAX_BIAS}")
_RANGES = {
    "max_tokens": _COUNT,
    "min_tokens": _COUNT,
    "temperature": _Range(Real, 0, 100, "a number from 0 to 100"),
    "top_p": _Range(Real, 0, 1, "a number from 0 to 1"),
    "top_k": _Range(Integral, -1, math.inf, "a whole number, or 0 or -1 for no limit"),
    "min_p": _Range(Real, 0, 1, "a number from 0 to 1"),
    "repetition_penalty": _Range(Real, 0.01, 100, "a number from 0.01 to 100"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "seed": _Range(Integral, -(2**63), 2**64 - 1, "a whole number of at most 64 bits"),
    "logprobs": _LOGPROBS,
    "prompt_logprobs": _LOGPROBS,
}
# What a generation_config.json can set, by its name there.
_MODEL_SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}
_UNSET = Sampling()


def model_defaults(files: Files) -> dict[str, Any]:
    """The fields of `Sampling` that the model sets."""
    config = json_object(files, "generation_config.json")
    defaults = {}
    for theirs, ours in _MODEL_SETTINGS.items():
        if (value := config.get(theirs)) is not None:
            if not _RANGES[ours].holds(value):
                problem = _out_of_range(theirs, _RANGES[ours], value)
                raise ModelError(f"in the model's generation_config.json, {problem}")
            defaults[ours] = value
    if config.get("do_sample") is False:  # A file that leaves it out samples, as in vLLM.
        defaults["temperature"] = 0
    return defaults


def with_defaults(sampling: Sampling, defaults: Mapping[str, Any]) -> Sampling:
    unset = {name: value for name, value in defaults.items() if getattr(sampling, name) is None}
    if "max_tokens" in unset:
        unset["max_tokens"] = max(unset["max_tokens"], sampling.min_tokens)
    return replace(sampling, **unset)


def check_sampling(sampling: Sampling, vocabulary: int) -> None:
    for name, allowed in _RANGES.items():
        value = getattr(sampling, name)
        is_unset = value is None and getattr(_UNSET, name) is None
        if not is_unset and not allowed.holds(value):
            raise SettingError(_out_of_range(name, allowed, value), name)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        problem = f"min_tokens is {sampling.min_tokens}, but max_tokens is {sampling.max_tokens}"
        raise SettingError(problem, "min_tokens")
    if not isinstance(sampling.ignore_eos, bool):
        raise SettingError("ignore_eos must be true or false", "ignore_eos")
    _check_bias(sampling.logit_bias, vocabulary)
    _check_stop(sampling.stop)


def _check_bias(biases: object, vocabulary: int) -> None:
    if not isinstance(biases, Mapping):
        raise SettingError("logit_bias must map token ids to numbers", "logit_bias")
    ids = _Range(Integral, 0, vocabulary - 1, f"a token id from 0 to {vocabulary - 1}")
    for token, bias in biases.items():
        if not ids.holds(token):
            raise SettingError(_out_of_range("a key of logit_bias", ids, token), "logit_bias")
        if not _BIAS.holds(bias):
            raise SettingError(_out_of_range(f"logit_bias[{token}]", _BIAS, bias), "logit_bias")


def _check_stop(stop: object) -> None:
    if not isinstance(stop, tuple | list) or len(stop) > MAX_STOP_STRINGS:
        raise SettingError(f"stop must be a list of at most {MAX_STOP_STRINGS} strings", "stop")
    for each in stop:
        if not isinstance(each, str) or not 0 < len(each) <= MAX_STOP_CHARACTERS:
            problem = f"a stop string must have 1 to {MAX_STOP_CHARACTERS} characters"
            raise SettingError(f"{problem}, not {reprlib.repr(each)}", "stop")
        if reason := unicode_problem(each):
            raise SettingError(f"a stop string {reason}", "stop")


def _out_of_range(name: str, allowed: _Range, value: object) -> str:
    return f"{name} must be {allowed.words}, not {reprlib.repr(value)}"
