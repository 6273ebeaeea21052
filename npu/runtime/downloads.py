"""Copies a model, and its external data, from an https:// or s3:// address."""

import posixpath
import re
import ssl
import time
import urllib.request
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urljoin

from npu.errors import ModelError, quoted
from npu.files import atomic_write
from npu.runtime.access import UNRESTRICTED, Access
from npu.runtime.external_data import external_files

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Limits:
    """The size and the time are for a model and its external data together."""

    size_bytes: int = 16 << 30
    total_s: float = 3600
    silence_s: float = 30


DEFAULT_LIMITS = Limits()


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
        if address.startswith("s3://"):
            chunks = _read_s3(address, self._limits.silence_s)
        else:
            chunks = _read_https(address, self._limits.silence_s, self._access)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ModelError(f"cannot make a folder for it: {error.strerror}") from error
        with atomic_write(path) as file, closing(chunks):
            for chunk in chunks:
                self._received_bytes += len(chunk)
                if self._received_bytes > self._limits.size_bytes:
                    raise _failure(f"it is over the limit of {self._limits.size_bytes} bytes")
                if time.monotonic() > self._deadline:
                    raise _failure(f"it takes over {self._limits.total_s:g} s")
                file.write(chunk)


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


def _read_https(address: str, silence_s: float, access: Access) -> Generator[bytes, None, None]:
    if re.match("https://[^/?]*@", address):
        raise ModelError("a user name or password in the address is not supported")
    if re.search("[^!-~]", address):
        raise ModelError("spaces and special characters in the address must be percent-encoded")
    tls = ssl.create_default_context()
    if access.authority:
        tls.load_verify_locations(cadata=access.authority)
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=tls), _HttpsRedirects(access), _Tokens(access)
    )
    try:
        with opener.open(address, timeout=silence_s) as response:
            while chunk := response.read1(_CHUNK_BYTES):
                yield chunk
            if response.length:
                raise _failure(f"the connection closed {response.length} bytes before the end")
    except HTTPError as error:
        error.close()
        raise _failure(f"the server answered with status {error.code}") from error
    except URLError as error:
        raise _failure(error.reason) from error
    except (OSError, HTTPException, ValueError) as error:
        raise _failure(error) from error


def _read_s3(address: str, silence_s: float) -> Generator[bytes, None, None]:
    bucket, _, key = address.removeprefix("s3://").partition("/")
    if not bucket or not key:
        raise ModelError("expected s3://bucket/path/file.onnx")
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise ModelError("s3:// needs an extra: pip install 'stream-npu[s3]'") from None
    config = Config(connect_timeout=silence_s, read_timeout=silence_s, retries={"mode": "standard"})
    try:
        with (
            closing(boto3.Session().client("s3", config=config)) as client,
            closing(client.get_object(Bucket=bucket, Key=key)["Body"]) as body,
        ):
            yield from body.iter_chunks(_CHUNK_BYTES)
    except Exception as error:  # Its errors and those of its transport have no common base.
        raise _failure(error) from error


def _failure(reason: object) -> ModelError:
    return ModelError(f"cannot download it: {reason}")
