"""Every error that a user can cause. The message says what was wrong, where, and what to do."""

import json
from numbers import Integral


def quoted(name: object) -> str:
    """A name from a model or a caller, in quotes and with its control characters escaped."""
    text = str(name)
    return json.dumps(text, ensure_ascii=not text.isprintable())


def plain(name: object) -> str:
    """The name as it is, or quoted if it has characters that a terminal would interpret."""
    return str(name) if str(name).isprintable() else quoted(name)


class NpuError(Exception):
    """The base of every error that a user can cause."""


class ModelError(NpuError):
    """A model cannot be found or read, is malformed, or uses something unsupported."""


class InputError(NpuError):
    """The caller's arguments or tensors do not match what the model takes."""


class Fp16OverflowError(InputError):
    """A tensor overflows FP16 on these inputs, and the run may not be retried in FP32."""

    def __init__(self, message: str, origin: str = "") -> None:
        super().__init__(message)
        self.origin = origin


class TiedAxesError(InputError):
    """Two axes with the same symbolic name have different lengths in these inputs."""


class PromptTooLongError(InputError):
    """A prompt, with the tokens that are asked for, does not fit a language model's context."""


class KernelError(InputError):
    """A custom kernel is wrong, at least for these shapes. The message starts with its line."""


class StorageError(NpuError):
    """A file cannot be written, as on a full disk. The model itself may be fine."""


class HostMemoryError(NpuError):
    """The work needs more host memory than the budget can ever give it."""


class HostMemoryFullError(HostMemoryError):
    """The work would fit the budget of host memory, but too little of it is free now."""


class RunCancelledError(NpuError):
    """The run was stopped because nobody wants its result any more."""


class WorkerError(NpuError):
    """A process that did the work has died or hung. The model and the request may be fine."""


class ProgramError(NpuError):
    """The verifier refused a program."""


class DeviceError(NpuError):
    """No card is available, or a card cannot do the work."""


class DeviceMemoryError(DeviceError):
    """An allocation does not fit in an NPC cluster's DDR."""


class DeviceFullError(DeviceMemoryError):
    """An allocation would fit in an empty NPC cluster, but too little of its DDR is free."""


class CardFaultError(DeviceError):
    """The NPC cluster that was to do the work has a fault. The request itself may be fine."""


def check_positive(name: str, number: object) -> None:
    """Raise InputError unless the argument is a positive integer."""
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 1:
        raise InputError(f"{name} must be a positive number, not {number!r}")


def check_threads(threads: object) -> None:
    if threads is not None:
        check_positive("threads", threads)
