"""The state of a download: what is left of its limits, and where a broken one resumes."""

import errno
import re
import socket
import ssl
import time
from dataclasses import dataclass
from typing import BinaryIO

from npu.errors import ModelError

_NETWORK_ERRORS = (ConnectionError, TimeoutError, socket.gaierror, ssl.SSLEOFError)
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL)
# A proxy's answer to CONNECT is only in the text of an error, which every client calls ProxyError.
_PROXY_FAILURE = r"(^|failed: )5\d\d\b"


@dataclass(frozen=True)
class Limits:
    """`size_bytes` and `total_s` are for a model and its external data together.

    `attempts` counts those in a row that get no further. With `revalidates`, the Hub must answer
    even for files that its client has cached.
    """

    size_bytes: int = 16 << 30
    total_s: float = 3600
    read_timeout_s: float = 30
    retry_delay_s: float = 1
    attempts: int = 3
    revalidates: bool = False


DEFAULT_LIMITS = Limits()


class TransientError(Exception):
    """Another attempt may succeed."""

    def __init__(self, reason: object, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


class SourceDownError(ModelError):
    """The source cannot be reached, is failing or has lost the file. It has refused nothing."""


def failure(reason: object, is_down: bool = False) -> ModelError:
    return (SourceDownError if is_down else ModelError)(f"cannot download it: {reason}")


def is_down_status(status: int) -> bool:
    """A file server whose volume is missing answers 404, so that counts too."""
    return status in (404, 408, 410, 429) or status >= 500


def is_network_failure(error: BaseException | None) -> bool:
    """Each client wraps the socket's error in its own. An untrusted certificate does not count."""
    while error:
        if isinstance(error, _NETWORK_ERRORS) or getattr(error, "errno", None) in _NO_ROUTE:
            return True
        if type(error).__name__ == "ProxyError" and re.search(_PROXY_FAILURE, str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


class Allowance:
    """The limits that a model's files share. `spent_bytes` counts those that are complete."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.spent_bytes = limits, 0
        self._deadline = time.monotonic() + limits.total_s

    def check(self, file_bytes: int) -> None:
        """Raise unless there is time and room for another file of this size."""
        if self.spent_bytes + file_bytes > self.limits.size_bytes:
            raise failure(f"it is over the limit of {self.limits.size_bytes} bytes")
        if time.monotonic() > self._deadline:
            raise failure(f"it takes over {self.limits.total_s:g} s", is_down=True)


class Transfer:
    """One file, over several attempts. It resumes only under one strong ETag (RFC 9110, 13.1.5).

    `setbacks` counts the attempts that have failed since one last got further than any before.
    """

    def __init__(self, file: BinaryIO, allowance: Allowance) -> None:
        self._file, self._allowance = file, allowance
        self.etag = ""
        self.setbacks = self._furthest_bytes = 0

    @property
    def range(self) -> str | None:
        """The value of the Range header that asks for the rest, if it can resume."""
        return f"bytes={self._file.tell()}-" if self.etag and self._file.tell() else None

    def begin(self, etag: str, length_bytes: int, content_range: str | None) -> None:
        """Take a response's headers. It has the whole file unless it has a `content_range`."""
        if content_range is None:
            self._file.seek(0)
            self._file.truncate()
            self.etag = etag if re.fullmatch(r'"[!-~]*"', etag) else ""
        else:
            found = re.fullmatch(rf"bytes {self._file.tell()}-(\d+)/(\d+)", content_range)
            # A server may ignore If-Range, and send a part of a newer file.
            if not (found and int(found[1]) + 1 == int(found[2]) and etag == self.etag):
                raise self.cannot_resume()
        self._allowance.check(self._file.tell() + length_bytes)

    def cannot_resume(self) -> TransientError:
        """The next attempt starts at the first byte."""
        self.etag = ""
        return TransientError("the server did not send the rest of the same file")

    def write(self, chunk: bytes) -> None:
        self._allowance.check(self._file.tell() + len(chunk))
        self._file.write(chunk)
        if self.etag and self._file.tell() > self._furthest_bytes:
            self.setbacks, self._furthest_bytes = 0, self._file.tell()
