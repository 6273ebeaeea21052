"""Bearer tokens. The daemon keeps only their SHA-256 digests."""

import hashlib
import hmac
import re
from pathlib import Path

from npu.errors import NpuError
from npu.hardware.spec import MIB
from npu.text_files import read_text

# Visible ASCII is all that both an HTTP header and gRPC metadata can carry.
_TOKEN = re.compile("[!-~]+")
MAX_TOKEN_FILE_BYTES = MIB


def read_tokens(path: Path) -> list[str]:
    """One a line, and at least one: an empty file must not leave the daemon open."""
    lines = [line.strip() for line in read_text(path, MAX_TOKEN_FILE_BYTES).split("\n")]
    for number, line in enumerate(lines, start=1):
        if line and not _TOKEN.fullmatch(line):
            raise NpuError(f"{path}, line {number}: expected a token of ASCII without spaces")
    if not any(lines):
        raise NpuError(f"{path}: expected a token on each line, got none")
    return [line for line in lines if line]


def read_digests(token_file: Path | None) -> tuple[bytes, ...]:
    return tuple(map(digest_of, read_tokens(token_file))) if token_file else ()


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def bearer_digest(authorization: str | None) -> bytes | None:
    """Of the token in an Authorization header, if it has one."""
    scheme, _, token = (authorization or "").partition(" ")
    return digest_of(token.strip()) if scheme.lower() == "bearer" else None


def is_among(digest: bytes, known: tuple[bytes, ...]) -> bool:
    """In constant time, whichever token matches and however much of it."""
    return sum(hmac.compare_digest(digest, each) for each in known) > 0
