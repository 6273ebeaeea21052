"""Downloads a model, and its external data, from an https:// or s3:// address."""

import posixpath
import ssl
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from npu.errors import ModelError, StorageError, quoted
from npu.files import atomic_write
from npu.sources.addresses import S3_VERSION
from npu.sources.external_data import external_files
from npu.sources.policy import UNRESTRICTED, SourcePolicy

ATTEMPTS = 3  # For S3 too: boto3 retries nothing once the body has begun.

_CHUNK_BYTES = 1 << 20
_MAX_REDIRECTS = 10
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_BROKEN_CONNECTION = (
    httpx.ReadError,
    httpx.ReadTimeout,
    httpx.RemoteProtocolError,
    ConnectionResetError,
    ssl.SSLEOFError,
)
# Some CDNs refuse a library's default user agent. Without compression, the size is known at once.
_HEADERS = {"User-Agent": "stream-npu", "Accept": "*/*", "Accept-Encoding": "identity"}


@dataclass(frozen=True)
class Limits:
    """`size_bytes` and `total_s` are for a model and its external data together."""

    size_bytes: int = 16 << 30
    total_s: float = 3600
    read_timeout_s: float = 30
    retry_delay_s: float = 1


DEFAULT_LIMITS = Limits()


class _TransientError(Exception):
    """Another attempt may succeed."""

    def __init__(self, reason: object, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


def download_model(
    address: str, folder: Path, limits: Limits = DEFAULT_LIMITS, policy: SourcePolicy = UNRESTRICTED
) -> Path:
    """Download into an empty folder, and return the model's file."""
    download = _Download(limits, policy)
    model_file = folder / ".model"
    download.copy(address, model_file)
    for location in external_files(model_file):
        try:
            download.copy(_beside(address, location), folder / location)
        except ModelError as error:
            raise ModelError(f"external data {quoted(location)}: {error}") from error
    return model_file


def _beside(address: str, location: str) -> str:
    """A query is kept, as it may be a token for the whole folder. An S3 version is one object's."""
    if address.startswith("s3://"):
        folder = posixpath.dirname(address.partition(S3_VERSION)[0])
        return posixpath.join(folder, posixpath.normpath(location))
    sibling = urlsplit(urljoin(address, quote(location)))
    return sibling._replace(query=urlsplit(address).query).geturl()


class _Download:
    def __init__(self, limits: Limits, policy: SourcePolicy) -> None:
        self._limits, self._policy = limits, policy
        self._deadline = time.monotonic() + limits.total_s
        self._received_bytes = 0

    def copy(self, address: str, path: Path) -> None:
        self._policy.check(address)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot make the folder {path.parent}: {error.strerror}") from error
        retrying = Retrying(
            retry=retry_if_exception(self._is_worth_retrying),
            wait=self._delay_s,
            sleep=time.sleep,
            stop=stop_after_attempt(ATTEMPTS),
            reraise=True,
        )
        try:
            retrying(self._attempt, address, path)
        except _TransientError as error:
            raise _failure(error) from error

    def _is_worth_retrying(self, error: BaseException) -> bool:
        longest_s = self._limits.read_timeout_s
        return isinstance(error, _TransientError) and error.retry_after_s <= longest_s

    def _delay_s(self, state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        asked_s = error.retry_after_s if isinstance(error, _TransientError) else 0
        return max(asked_s, state.attempt_number * self._limits.retry_delay_s)

    def _attempt(self, address: str, path: Path) -> None:
        if address.startswith("s3://"):
            chunks = _read_s3(address, self._limits.read_timeout_s, self._check_limits)
        else:
            chunks = _read_https(
                address, self._limits.read_timeout_s, self._check_limits, self._policy
            )
        with atomic_write(path) as file, closing(chunks):
            for chunk in chunks:
                self._check_limits(file.tell() + len(chunk))
                file.write(chunk)
            self._received_bytes += file.tell()

    def _check_limits(self, file_bytes: int) -> None:
        if self._received_bytes + file_bytes > self._limits.size_bytes:
            raise _failure(f"it is over the limit of {self._limits.size_bytes} bytes")
        if time.monotonic() > self._deadline:
            raise _failure(f"it takes over {self._limits.total_s:g} s")


def _read_https(
    address: str, timeout_s: float, check_size: Callable[[int], None], policy: SourcePolicy
) -> Generator[bytes, None, None]:
    """`check_size` is called with the announced size before the body is read."""
    try:
        with _final_response(httpx.URL(address), timeout_s, policy) as response:
            reason = f"the server answered with status {response.status_code}"
            if response.status_code in _TRANSIENT_STATUSES:
                asked = response.headers.get("Retry-After", "")
                raise _TransientError(reason, float(asked) if asked.isdecimal() else 0)
            if response.status_code != httpx.codes.OK:  # Other successes are not the whole file.
                raise _failure(reason)
            check_size(int(response.headers.get("Content-Length", 0)))
            yield from response.iter_raw()
    except (httpx.TransportError, httpx.InvalidURL, OSError, ValueError) as error:
        if _is_broken_connection(error):
            raise _TransientError(error) from error
        raise _failure(error) from error


def _is_broken_connection(error: BaseException | None) -> bool:
    """httpx has one error for every failure to connect, so its causes are looked at too."""
    while error and not isinstance(error, _BROKEN_CONNECTION):
        error = error.__cause__ or error.__context__
    return error is not None


@contextmanager
def _final_response(
    url: httpx.URL, timeout_s: float, policy: SourcePolicy
) -> Iterator[httpx.Response]:
    """Follow redirects without reading their bodies. The policy must allow each target."""
    for remaining in range(_MAX_REDIRECTS, -1, -1):
        with _get(url, timeout_s, policy) as response:
            if not (remaining and response.has_redirect_location):
                yield response
                return
        url = url.join(response.headers["Location"])
        if url.scheme != "https":
            raise _failure("it redirects to an address that is not https://")
        try:
            policy.check(str(url))
        except ModelError as error:
            raise _failure(f"it redirects, and {error}") from error


@contextmanager
def _get(url: httpx.URL, timeout_s: float, policy: SourcePolicy) -> Iterator[httpx.Response]:
    """One request, with the token for its own address and no other.

    It uses httpx's transport and not its client, which logs each URL with its query (a signature,
    perhaps) and fails on an IPv6 range in NO_PROXY.
    """
    if url.userinfo:
        raise ModelError("a user name or password in the address is not supported")
    tls = ssl.create_default_context()
    if policy.authority:
        tls.load_verify_locations(cadata=policy.authority)
    proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get("https")
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    timeout = httpx.Timeout(timeout_s).as_dict()
    request = httpx.Request("GET", url, headers=_HEADERS, extensions={"timeout": timeout})
    if token := policy.token_for(str(url)):
        request.headers["Authorization"] = f"Bearer {token}"
    with (
        httpx.HTTPTransport(verify=tls, proxy=proxy) as transport,
        closing(transport.handle_request(request)) as response,
    ):
        yield response


def _read_s3(
    address: str, timeout_s: float, check_size: Callable[[int], None]
) -> Generator[bytes, None, None]:
    address, _, version = address.partition(S3_VERSION)
    bucket, _, key = address.removeprefix("s3://").partition("/")
    if not bucket or not key:
        raise ModelError("expected s3://bucket/path/file.onnx")
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import (
            IncompleteReadError,
            ReadTimeoutError,
            ResponseStreamingError,
        )
    except ImportError:
        raise ModelError("s3:// needs boto3: pip install boto3") from None
    config = Config(connect_timeout=timeout_s, read_timeout=timeout_s, retries={"mode": "standard"})
    advice, pinned = "", {"VersionId": version} if version else {}
    try:
        session = boto3.Session()
        if session.get_credentials() is None:  # A public bucket needs none, but boto3 insists.
            config = config.merge(Config(signature_version=UNSIGNED))
            advice = "; no AWS credentials were found"
        with closing(session.client("s3", config=config)) as client:
            reply = client.get_object(Bucket=bucket, Key=key, **pinned)
            with closing(reply["Body"]) as body:
                check_size(reply.get("ContentLength", 0))
                yield from body.iter_chunks(_CHUNK_BYTES)
    except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError) as error:
        raise _TransientError(error) from error
    except ModelError:
        raise
    except Exception as error:  # Its errors and those of its transport have no common base.
        raise _failure(f"{error}{advice}") from error


def _failure(reason: object) -> ModelError:
    return ModelError(f"cannot download it: {reason}")
