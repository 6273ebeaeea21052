"""The source policy: an allow-list of sources, and the credentials to send to them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from npu.errors import InputError, ModelError, quoted
from npu.sources.addresses import DEFAULT_REVISION, split_revision, without_secrets
from npu.sources.local.paths import real_path

_SCHEMES = ("builtin", "hf", "https", "s3")
_HTTPS_PORT = 443


@dataclass(frozen=True)
class Prefix:
    """The start of an address, in whole segments: `hf://a` covers `hf://a/m`, but not `hf://ab`.

    One that names a revision of a Hub repository covers only that revision.
    """

    parts: tuple[str, ...]
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Prefix":
        parts = _parts(text)
        if parts is None or "?" in text or "#" in text:
            raise InputError(
                "expected an absolute path, or the start of a builtin://, hf://, https:// or "
                's3:// address with no "..", user name or query, '
                f"got {quoted(without_secrets(text))}"
            )
        while not parts[-1]:
            parts.pop()
        return cls(tuple(parts), split_revision(text)[1])

    def covers(self, source: str) -> bool:
        if self.revision not in (None, split_revision(source)[1] or DEFAULT_REVISION):
            return False
        return tuple((_parts(source) or ())[: len(self.parts)]) == self.parts


@dataclass(frozen=True)
class SourcePolicy:
    """An allow-list of sources, and the bearer tokens to send to them.

    With `allowed` None, every source is allowed. `authority` has CA certificates in PEM, which are
    trusted beside the system's.
    """

    allowed: Sequence[Prefix] | None = None
    tokens: Sequence[tuple[Prefix, str]] = field(default=(), repr=False)
    authority: str = field(default="", repr=False)

    def allows(self, source: str) -> bool:
        return self.allowed is None or any(each.covers(source) for each in self.allowed)

    def check(self, source: str) -> None:
        if not self.allows(source):
            raise ModelError(
                f"{without_secrets(source)} is not an allowed source; the operator can add it "
                "with --allow-source, which is the chart's npuModels.allowedSources"
            )

    def token_for(self, address: str) -> str | None:
        """The token of the longest prefix that covers the address."""
        matches = [(len(at.parts), token) for at, token in self.tokens if at.covers(address)]
        return max(matches)[1] if matches else None


UNRESTRICTED = SourcePolicy()


def parse_tokens(text: str) -> tuple[tuple[Prefix, str], ...]:
    """Lines of `https://HOST/PATH TOKEN`. No error repeats a line, which may hold a token."""
    tokens: dict[Prefix, str] = {}
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        if found := re.fullmatch(r"\s*(https://[^/\s@?#][^\s@?#]*)\s+([!-~]+)\s*", line):
            if tokens.setdefault(Prefix.parse(found[1]), found[2]) != found[2]:
                raise InputError(f"line {number}: an earlier line gives this address another token")
        elif line.strip():
            raise InputError(f"line {number}: expected https://HOST/PATH, a space and a token")
    return tuple(tokens.items())


def _parts(source: str) -> list[str] | None:
    """The scheme, the host and the path's segments. None if a server might parse it otherwise."""
    if not source.isprintable():
        return None
    if source.startswith("/"):
        return list(real_path(Path(source)).parts)
    scheme, separator, rest = source.partition("://")
    if not separator or scheme not in _SCHEMES:
        return None
    if scheme == "https" and rest:
        return _web_parts(source)
    if _has_traversal(rest.replace("@", "/")):
        return None
    return [scheme, *split_revision(source)[0].partition("://")[2].split("/")]


def _web_parts(address: str) -> list[str] | None:
    try:
        split = urlsplit(address)
        port = _HTTPS_PORT if split.port is None else split.port
    except ValueError:
        return None
    if not re.fullmatch(r"[\w.:\[\]-]+", split.netloc, re.ASCII) or _has_traversal(split.path):
        return None
    return ["https", f"{split.hostname}:{port}", *map(unquote, split.path.split("/")[1:])]


def _has_traversal(path: str) -> bool:
    """Whether a path has a `..` segment, in any spelling.

    Some servers decode twice, take a backslash for a slash, or drop what follows a semicolon.
    """
    while (decoded := unquote(path)) != path:
        path = decoded
    return ".." in (part.strip() for part in re.split(r"[/\\;?#\0]", path))
