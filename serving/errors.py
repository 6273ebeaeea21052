"""How a request can end. Metrics count outcomes, and each adapter has a status code for each."""

import asyncio
from enum import StrEnum, auto

from npu.errors import (
    DeviceError,
    DeviceMemoryError,
    HostMemoryError,
    HostMemoryFullError,
    InputError,
    ModelError,
    NpuError,
    RunCancelledError,
    StorageError,
    WorkerError,
)


class IncompleteModelError(ModelError):
    """Its files are missing or hold no whole model: a copy in progress, say, or a stray folder."""


class UnsettledError(ModelError):
    """Its files changed just before or while they were read. A later attempt may succeed."""


class UnknownModelError(NpuError):
    """The daemon serves no model of that name and version."""


class UnsupportedError(NpuError):
    """The request uses an extension of the protocol that the daemon lacks."""


class ParameterError(InputError):
    """A request's field, `param`, is wrong or not supported. `code` is for programs to match."""

    def __init__(self, message: str, param: str, code: str) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class UnknownSequenceError(InputError):
    """A request goes on with a sequence whose state is not here. It never gets a fresh one."""

    def __init__(self, sequence: object, cause: str = "") -> None:
        cause = cause or (
            "it was never started here, or its state is lost; a sequence does not outlive a "
            "reload of its model, and stays with one daemon and one token. Behind a Service with "
            "no session affinity it stays with one connection too, so send it on a gRPC stream"
        )
        super().__init__(f"{sequence} is not active: {cause}. Start again with sequence_start")


class QueueFullError(NpuError):
    """Too many requests already wait for the model."""


class ShuttingDownError(NpuError):
    """The daemon is finishing the requests it has, and takes no more."""

    def __init__(self, message: str = "the daemon is shutting down; try another one") -> None:
        super().__init__(message)


class QueueTimeoutError(NpuError):
    """The request waited longer than its `timeout`, or the model's."""


class UnavailableModelError(NpuError):
    """The model is in the repository or is declared, but is not loaded or cannot be."""


class TooLargeError(NpuError):
    """The request is over the size limit."""


class UnauthenticatedError(NpuError):
    """The request lacks a valid token."""


class ForbiddenError(NpuError):
    """Model control is off, or the token does not allow it."""


class Outcome(StrEnum):
    OK = auto()
    INVALID_INPUT = auto()
    UNKNOWN_MODEL = auto()
    UNSUPPORTED = auto()
    QUEUE_FULL = auto()
    QUEUE_TIMEOUT = auto()
    MEMORY_FULL = auto()
    MODEL_UNAVAILABLE = auto()
    BAD_MODEL = auto()
    TOO_LARGE = auto()
    UNAUTHENTICATED = auto()
    FORBIDDEN = auto()
    SHUTTING_DOWN = auto()
    OUT_OF_MEMORY = auto()
    DEVICE_ERROR = auto()
    CANCELLED = auto()
    INTERNAL_ERROR = auto()


class RelayedError(NpuError):
    """A peer's refusal of a forwarded request, to be passed on as it came."""

    def __init__(
        self, outcome: Outcome, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.outcome, self.param, self.code = outcome, param, code


class MemberError(RelayedError):
    """The failure of an ensemble's step, with the outcome that it had in its member."""


_OUTCOMES: dict[type[BaseException], Outcome] = {
    InputError: Outcome.INVALID_INPUT,
    UnknownModelError: Outcome.UNKNOWN_MODEL,
    UnsupportedError: Outcome.UNSUPPORTED,
    QueueFullError: Outcome.QUEUE_FULL,
    QueueTimeoutError: Outcome.QUEUE_TIMEOUT,
    UnavailableModelError: Outcome.MODEL_UNAVAILABLE,
    StorageError: Outcome.MODEL_UNAVAILABLE,
    WorkerError: Outcome.MODEL_UNAVAILABLE,
    ModelError: Outcome.BAD_MODEL,
    TooLargeError: Outcome.TOO_LARGE,
    UnauthenticatedError: Outcome.UNAUTHENTICATED,
    ForbiddenError: Outcome.FORBIDDEN,
    ShuttingDownError: Outcome.SHUTTING_DOWN,
    DeviceMemoryError: Outcome.OUT_OF_MEMORY,
    HostMemoryError: Outcome.OUT_OF_MEMORY,
    HostMemoryFullError: Outcome.MEMORY_FULL,
    RunCancelledError: Outcome.CANCELLED,
    DeviceError: Outcome.DEVICE_ERROR,
    asyncio.CancelledError: Outcome.CANCELLED,
    BaseException: Outcome.INTERNAL_ERROR,
}


def outcome_of(error: BaseException) -> Outcome:
    """The outcome of the most specific class that the error belongs to."""
    if isinstance(error, RelayedError):
        return error.outcome
    return next(_OUTCOMES[kind] for kind in type(error).__mro__ if kind in _OUTCOMES)
