"""What a caller is told of an error, before an adapter puts it in its protocol's form."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from npu.errors import NpuError, quoted
from serving.errors import Outcome, ParameterError, RelayedError, outcome_of

STATUS_CODES: dict[Outcome, int] = {
    Outcome.OK: 200,
    Outcome.INVALID_INPUT: 400,
    Outcome.BAD_MODEL: 400,
    Outcome.UNAUTHENTICATED: 401,
    Outcome.FORBIDDEN: 403,
    Outcome.UNKNOWN_MODEL: 404,
    Outcome.TOO_LARGE: 413,
    Outcome.CANCELLED: 499,  # As proxies log it: the caller is no longer there to read it.
    Outcome.INTERNAL_ERROR: 500,
    Outcome.UNSUPPORTED: 501,
    Outcome.QUEUE_FULL: 503,
    Outcome.QUEUE_TIMEOUT: 503,
    Outcome.MEMORY_FULL: 503,
    Outcome.MODEL_UNAVAILABLE: 503,
    Outcome.SHUTTING_DOWN: 503,
    Outcome.DEVICE_ERROR: 503,
    Outcome.OUT_OF_MEMORY: 507,
}

# An error may quote a name of any length.
_MAX_CHARACTERS = 2000

_log = logging.getLogger(__name__)


@dataclass
class Failure:
    """One that HTTP itself causes has no `outcome`. `param` and `code` are a ParameterError's."""

    status: int
    message: str
    outcome: Outcome | None = None
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.message, self.param = _shortened(self.message), self.param and _shortened(self.param)


def failure_of(request: web.BaseRequest, error: Exception) -> Failure:
    """The daemon's own faults go to the log instead."""
    match error:
        case ParameterError() | RelayedError():
            return _refusal(outcome_of(error), str(error), error.param, error.code)
        case NpuError():
            return _refusal(outcome_of(error), str(error))
        case web.HTTPMethodNotAllowed():
            allowed = error.headers[hdrs.ALLOW]
            message = f"expected the method {allowed}, got {request.method}"
            return Failure(error.status, message, headers={hdrs.ALLOW: allowed})
        case web.HTTPNotFound():
            return Failure(error.status, f"there is no route {quoted(request.path)}")
        case web.HTTPException():
            return Failure(error.status, error.text or error.reason)
        case web.RequestPayloadError() | HttpProcessingError() | ConnectionError():
            return Failure(HTTPStatus.BAD_REQUEST, "expected a whole body, got a broken one")
    _log.error("%s %s failed", request.method, quoted(request.path), exc_info=error)
    return _refusal(Outcome.INTERNAL_ERROR, "internal error; see the daemon's log")


def _refusal(
    outcome: Outcome, message: str, param: str | None = None, code: str | None = None
) -> Failure:
    headers = {"WWW-Authenticate": "Bearer"} if outcome is Outcome.UNAUTHENTICATED else {}
    return Failure(STATUS_CODES[outcome], message, outcome, param, code, headers)


def _shortened(text: str) -> str:
    return text[:_MAX_CHARACTERS] + "..." if len(text) > _MAX_CHARACTERS else text
