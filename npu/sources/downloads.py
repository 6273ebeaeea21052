"""Downloads a model, and its external data, from an https:// or s3:// address."""

import posixpath
import ssl
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception

from npu.errors import ModelError, StorageError, quoted
from npu.files import atomic_write
from npu.sources.addresses import S3_VERSION
from npu.sources.local.external_data import external_files
from npu.sources.policy import UNRESTRICTED, SourcePolicy
from npu.sources.transfers import (
    DEFAULT_LIMITS,
    Allowance,
    Limits,
    Transfer,
    TransientError,
    failure,
    is_down_status,
    is_network_failure,
)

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
            raise type(error)(f"external data {quoted(location)}: {error}") from error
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
        self._limits, self._policy, self._allowance = limits, policy, Allowance(limits)

    def copy(self, address: str, path: Path) -> None:
        self._policy.check(address)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot make the folder {path.parent}: {error.strerror}") from error
        with atomic_write(path) as file:
            transfer = Transfer(file, self._allowance)
            retrying = Retrying(
                retry=retry_if_exception(self._is_worth_retrying),
                wait=partial(self._delay_s, transfer),
                sleep=time.sleep,
                stop=lambda _: transfer.setbacks >= self._limits.attempts,
                reraise=True,
            )
            try:
                retrying(self._attempt, address, transfer)
            except TransientError as error:
                raise failure(error, is_down=True) from error
            self._allowance.spent_bytes += file.tell()

    def _is_worth_retrying(self, error: BaseException) -> bool:
        longest_s = self._limits.read_timeout_s
        return isinstance(error, TransientError) and error.retry_after_s <= longest_s

    def _delay_s(self, transfer: Transfer, state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        asked_s = error.retry_after_s if isinstance(error, TransientError) else 0
        return max(asked_s, transfer.setbacks * self._limits.retry_delay_s)

    def _attempt(self, address: str, transfer: Transfer) -> None:
        if address.startswith("s3://"):
            chunks = _read_s3(address, self._limits, transfer)
        else:
            chunks = _read_https(address, self._limits.read_timeout_s, transfer, self._policy)
        try:
            with closing(chunks):
                for chunk in chunks:
                    transfer.write(chunk)
        except TransientError:
            transfer.setbacks += 1
            raise


def _read_https(
    address: str, timeout_s: float, transfer: Transfer, policy: SourcePolicy
) -> Generator[bytes, None, None]:
    resuming = {"Range": transfer.range, "If-Range": transfer.etag} if transfer.range else {}
    try:
        with _final_response(httpx.URL(address), resuming, timeout_s, policy) as response:
            status, headers = response.status_code, response.headers
            reason = f"the server answered with status {status}"
            if status in _TRANSIENT_STATUSES:
                asked = headers.get("Retry-After", "")
                raise TransientError(reason, float(asked) if asked.isdecimal() else 0)
            if resuming and status == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise transfer.cannot_resume()
            is_rest = resuming and status == httpx.codes.PARTIAL_CONTENT
            if status != httpx.codes.OK and not is_rest:  # Other successes are not the whole file.
                raise failure(reason, is_down_status(status))
            part = headers.get("Content-Range", "") if is_rest else None
            transfer.begin(headers.get("ETag", ""), int(headers.get("Content-Length", 0)), part)
            yield from response.iter_raw()
    except (httpx.TransportError, httpx.InvalidURL, OSError, ValueError) as error:
        if _is_broken_connection(error):
            raise TransientError(error) from error
        raise failure(error, is_network_failure(error)) from error


def _is_broken_connection(error: BaseException | None) -> bool:
    """httpx has one error for every failure to connect, so its causes are looked at too."""
    while error and not isinstance(error, _BROKEN_CONNECTION):
        error = error.__cause__ or error.__context__
    return error is not None


@contextmanager
def _final_response(
    url: httpx.URL, headers: Mapping[str, str], timeout_s: float, policy: SourcePolicy
) -> Iterator[httpx.Response]:
    """Follow redirects without reading their bodies. The policy must allow each target."""
    for remaining in range(_MAX_REDIRECTS, -1, -1):
        with _get(url, headers, timeout_s, policy) as response:
            if not (remaining and response.has_redirect_location):
                yield response
                return
        url = url.join(response.headers["Location"])
        if url.scheme != "https":
            raise failure("it redirects to an address that is not https://")
        try:
            policy.check(str(url))
        except ModelError as error:
            raise failure(f"it redirects, and {error}") from error


@contextmanager
def _get(
    url: httpx.URL, headers: Mapping[str, str], timeout_s: float, policy: SourcePolicy
) -> Iterator[httpx.Response]:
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
    request = httpx.Request(
        "GET", url, headers={**_HEADERS, **headers}, extensions={"timeout": timeout}
    )
    if token := policy.token_for(str(url)):
        request.headers["Authorization"] = f"Bearer {token}"
    with (
        httpx.HTTPTransport(verify=tls, proxy=proxy) as transport,
        closing(transport.handle_request(request)) as response,
    ):
        yield response


def _read_s3(address: str, limits: Limits, transfer: Transfer) -> Generator[bytes, None, None]:
    address, _, version = address.partition(S3_VERSION)
    bucket, _, key = address.removeprefix("s3://").partition("/")
    if not bucket or not key:
        raise ModelError("expected s3://bucket/path/file.onnx")
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import (
            ClientError,
            IncompleteReadError,
            ReadTimeoutError,
            ResponseStreamingError,
        )
    except ImportError:
        raise ModelError("s3:// needs boto3: pip install boto3") from None
    # boto3 retries nothing once the body has begun, so the caller's retries are needed too.
    config = Config(
        connect_timeout=limits.read_timeout_s,
        read_timeout=limits.read_timeout_s,
        retries={"mode": "standard", "total_max_attempts": limits.attempts},
    )
    advice, wanted = "", {"VersionId": version, "Range": transfer.range}
    try:
        session = boto3.Session()
        if session.get_credentials() is None:  # A public bucket needs none, but boto3 insists.
            config = config.merge(Config(signature_version=UNSIGNED))
            advice = "; no AWS credentials were found"
        with closing(session.client("s3", config=config)) as client:
            reply = client.get_object(
                Bucket=bucket, Key=key, **{k: v for k, v in wanted.items() if v}
            )
            with closing(reply["Body"]) as body:
                part = reply.get("ContentRange") if transfer.range else None
                transfer.begin(reply.get("ETag", ""), reply.get("ContentLength", 0), part)
                yield from body.iter_chunks(_CHUNK_BYTES)
    except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError) as error:
        raise TransientError(error) from error
    except (ModelError, TransientError):
        raise
    except Exception as error:  # Its errors and those of its transport have no common base.
        is_down = is_network_failure(error)
        if isinstance(error, ClientError):
            if error.response["Error"].get("Code") == "InvalidRange":
                raise transfer.cannot_resume() from error
            is_down = is_down_status(error.response["ResponseMetadata"]["HTTPStatusCode"])
        raise failure(f"{error}{advice}", is_down) from error
