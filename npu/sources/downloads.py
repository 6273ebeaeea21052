"""Copies a model, and its external data, from an https:// or s3:// address."""

import posixpath
import re
import ssl
import string
import time
import urllib.request
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urljoin

from npu.errors import ModelError, StorageError, quoted
from npu.files import atomic_write
from npu.sources.access import UNRESTRICTED, Access
from npu.sources.external_data import external_files

_CHUNK_BYTES = 1 << 20
# urllib repeats nothing, and boto3 nothing once the body has begun.
ATTEMPTS = 3
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Limits:
    """The size and the time are for a model and its external data together."""

    size_bytes: int = 16 << 30
    total_s: float = 3600
    silence_s: float = 30
    pause_s: float = 1


DEFAULT_LIMITS = Limits()


class _PassingError(Exception):
    """Another attempt may succeed, after the wait that the server asked for."""

    def __init__(self, reason: object, wait_s: float = 0) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


def download_model(
    address: str, folder: Path, limits: Limits = DEFAULT_LIMITS, access: Access = UNRESTRICTED
) -> Path:
    """The model's file, in a folder that was empty."""
    download = _Download(limits, access)
    model_file = folder / ".model"
    download.copy(address, model_file)
    for location in external_files(model_file):
        try:
            download.copy(_beside(address, location), folder / location)
        except ModelError as error:
            raise ModelError(f"external data {quoted(location)}: {error}") from error
    return model_file


def _beside(address: str, location: str) -> str:
    if address.startswith("s3://"):
        return posixpath.join(posixpath.dirname(address), posixpath.normpath(location))
    return urljoin(address, quote(location))


class _Download:
    def __init__(self, limits: Limits, access: Access) -> None:
        self._limits, self._access = limits, access
        self._deadline = time.monotonic() + limits.total_s
        self._received_bytes = 0

    def copy(self, address: str, path: Path) -> None:
        self._access.check(address)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot make the folder {path.parent}: {error.strerror}") from error
        for attempt in range(1, ATTEMPTS + 1):
            try:
                self._attempt(address, path)
                break
            except _PassingError as error:
                if attempt == ATTEMPTS or error.wait_s > self._limits.silence_s:
                    raise _failure(error) from error
                time.sleep(max(error.wait_s, attempt * self._limits.pause_s))

    def _attempt(self, address: str, path: Path) -> None:
        if address.startswith("s3://"):
            chunks = _read_s3(address, self._limits.silence_s, self._check)
        else:
            chunks = _read_https(address, self._limits.silence_s, self._check, self._access)
        with atomic_write(path) as file, closing(chunks):
            for chunk in chunks:
                self._check(file.tell() + len(chunk))
                file.write(chunk)
            self._received_bytes += file.tell()

    def _check(self, file_bytes: int) -> None:
        if self._received_bytes + file_bytes > self._limits.size_bytes:
            raise _failure(f"it is over the limit of {self._limits.size_bytes} bytes")
        if time.monotonic() > self._deadline:
            raise _failure(f"it takes over {self._limits.total_s:g} s")


class _HttpsRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, access: Access) -> None:
        self._access = access

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        _, response, *_, target = arguments
        response.close()  # Or else urllib reads its body, however long.
        if not target.startswith("https://"):
            raise _failure("it redirects to an address that is not https://")
        try:
            self._access.check(target)
        except ModelError as error:
            raise _failure(f"it redirects, and {error}") from error
        return super().redirect_request(*arguments)


class _Tokens(urllib.request.BaseHandler):
    """Gives each request, a redirected one too, the token for its own address and no other."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def https_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if token := self._access.token_for(request.full_url):
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        return request


def _read_https(
    address: str, silence_s: float, announce: Callable[[int], None], access: Access
) -> Generator[bytes, None, None]:
    """`announce` is told the size before anything is read."""
    if re.match("https://[^/?]*@", address):
        raise ModelError("a user name or password in the address is not supported")
    tls = ssl.create_default_context()
    if access.authority:
        tls.load_verify_locations(cadata=access.authority)
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=tls), _HttpsRedirects(access), _Tokens(access)
    )
    try:
        with opener.open(quote(address, string.punctuation), timeout=silence_s) as response:
            if response.status != 200:  # To urllib, a part of the file or none is a success too.
                raise _failure(f"the server answered with status {response.status}")
            announce(response.length or 0)
            while chunk := response.read1(_CHUNK_BYTES):
                yield chunk
            if response.length:
                raise _PassingError(f"the connection closed {response.length} bytes before the end")
    except HTTPError as error:
        error.close()
        reason, wait = f"the server answered with status {error.code}", error.headers["Retry-After"]
        if error.code in _PASSING_STATUSES:
            raise _PassingError(reason, float(wait) if str(wait).isdecimal() else 0) from error
        raise _failure(reason) from error
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, URLError) else error
        if isinstance(cause, ConnectionResetError | IncompleteRead | ssl.SSLEOFError):
            raise _PassingError(cause) from error
        raise _failure(cause) from error


def _read_s3(
    address: str, silence_s: float, announce: Callable[[int], None]
) -> Generator[bytes, None, None]:
    bucket, _, key = address.removeprefix("s3://").partition("/")
    if not bucket or not key:
        raise ModelError("expected s3://bucket/path/file.onnx")
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import IncompleteReadError, ResponseStreamingError
    except ImportError:
        raise ModelError("s3:// needs boto3: pip install boto3") from None
    config = Config(connect_timeout=silence_s, read_timeout=silence_s, retries={"mode": "standard"})
    advice = ""
    try:
        session = boto3.Session()
        if session.get_credentials() is None:  # A public bucket needs none, but boto3 insists.
            config = config.merge(Config(signature_version=UNSIGNED))
            advice = "; no AWS credentials were found"
        with closing(session.client("s3", config=config)) as client:
            reply = client.get_object(Bucket=bucket, Key=key)
            with closing(reply["Body"]) as body:
                announce(reply.get("ContentLength", 0))
                yield from body.iter_chunks(_CHUNK_BYTES)
    except (IncompleteReadError, ResponseStreamingError) as error:
        raise _PassingError(error) from error
    except ModelError:
        raise
    except Exception as error:  # Its errors and those of its transport have no common base.
        raise _failure(f"{error}{advice}") from error


def _failure(reason: object) -> ModelError:
    return ModelError(f"cannot download it: {reason}")
