"""The parts of a source's address, and how messages show it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from npu.errors import NpuError

# As in Hugging Face's own addresses, any other revision that has a slash spells it %2F.
_HUB_REVISION = re.compile(r"(hf://[^/@]+/[^/@]+)@(refs/(?:pr|convert)/[^/]+|[^/]*)(.*)", re.DOTALL)

DEFAULT_REVISION = "main"
S3_VERSION = "?versionId="


def without_secrets(source: str) -> str:
    """A source as messages show it. The query of a signed address is a credential."""
    if web := re.match(r"(\s*[\w+.-]+://)(?:[^/?]*@)?([^?#]*)", source):
        return web[1] + web[2]
    return source


def split_revision(source: str) -> tuple[str, str | None]:
    """`hf://a/m@v1/x.onnx` gives `hf://a/m/x.onnx` and `v1`. Other sources have no revision."""
    if found := _HUB_REVISION.fullmatch(source):
        return found[1] + found[3], unquote(found[2])
    return source, None


@contextmanager
def naming_source(source: str | os.PathLike[str]) -> Iterator[None]:
    """Start the message of any NpuError with the source that it is about."""
    try:
        yield
    except NpuError as error:
        raise type(error)(f"{without_secrets(os.fspath(source))}: {error}") from error
