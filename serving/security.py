"""Who may call the daemon: TLS, client certificates and bearer tokens, for every transport."""

import hashlib
import hmac
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from npu.errors import NpuError
from serving.errors import ForbiddenError, UnauthenticatedError

# Visible ASCII is all that both an HTTP header and gRPC metadata can carry.
_TOKEN = re.compile(rb"[!-~]+")


@dataclass(frozen=True)
class Tls:
    """The PEM files as gRPC takes them, and the same as a context for HTTP."""

    certificate_chain: bytes
    private_key: bytes = field(repr=False)
    client_ca: bytes | None
    context: ssl.SSLContext

    @classmethod
    def load(cls, cert: Path, key: Path, client_ca: Path | None) -> Self:
        def refuse_password() -> NoReturn:  # OpenSSL would ask for one at the terminal.
            raise NpuError(f"{key}: expected a private key without a password")

        chain, private_key = _read(cert), _read(key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, refuse_password)
        except ssl.SSLError as error:
            raise NpuError(f"{cert}, {key}: expected a PEM certificate and its key") from error
        if client_ca is None:
            return cls(chain, private_key, None, context)
        context.verify_mode = ssl.CERT_REQUIRED
        return cls(chain, private_key, trust(context, client_ca), context)


@dataclass(frozen=True)
class Security:
    """By default, plain text and open to all. Tokens are kept only as their SHA-256 digests."""

    tls: Tls | None = None
    inference_digests: tuple[bytes, ...] = field(default=(), repr=False)
    control_digests: tuple[bytes, ...] = field(default=(), repr=False)

    @classmethod
    def load(
        cls,
        *,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        tls_client_ca: Path | None = None,
        token_file: Path | None = None,
        control_token_file: Path | None = None,
    ) -> Self:
        """Read and check every file now, so that a mistake stops the daemon before it listens."""
        tls = None
        if tls_cert and tls_key:
            tls = Tls.load(tls_cert, tls_key, tls_client_ca)
        elif tls_cert or tls_key or tls_client_ca:
            raise NpuError("TLS needs both --tls-cert and --tls-key")
        inference, control = _digests(token_file), _digests(control_token_file)
        if set(inference) & set(control):
            raise NpuError(
                f"{token_file} and {control_token_file} share a token; model control needs its own"
            )
        return cls(tls, inference, control)

    @property
    def has_inference_token(self) -> bool:
        return bool(self.inference_digests)

    @property
    def has_control_token(self) -> bool:
        return bool(self.control_digests)

    def ssl_context(self) -> ssl.SSLContext | None:
        return self.tls.context if self.tls else None

    def check(self, authorization: str | None, *, control: bool = False) -> None:
        """Raise unless this Authorization header allows a call. A control token allows any."""
        if not self.has_inference_token and not (control and self.has_control_token):
            return
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError('expected the header "authorization: Bearer TOKEN"')
        digest = _digest(token.strip())
        if _among(digest, self.control_digests):
            return
        if not _among(digest, self.inference_digests):
            raise UnauthenticatedError("the token is not valid")
        if control:
            raise ForbiddenError("model control needs a token from --control-token-file")


def read_tokens(path: Path) -> list[str]:
    """One a line, and at least one: an empty file must not leave the daemon open."""
    lines = [line.strip() for line in _read(path).splitlines()]
    for number, line in enumerate(lines, start=1):
        if line and not _TOKEN.fullmatch(line):
            raise NpuError(f"{path}, line {number}: expected a token of ASCII without spaces")
    if not any(lines):
        raise NpuError(f"{path}: expected a token on each line, got none")
    return [line.decode() for line in lines if line]


def trust(context: ssl.SSLContext, authorities: Path) -> bytes:
    """Make the context accept what these authorities signed, and return their certificates."""
    certificates = _read(authorities)
    try:
        context.load_verify_locations(authorities)
    except ssl.SSLError as error:
        raise NpuError(f"{authorities}: expected PEM certificates") from error
    return certificates


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise NpuError(f"cannot read {path}: {error.strerror}") from error


def _digests(token_file: Path | None) -> tuple[bytes, ...]:
    return tuple(map(_digest, read_tokens(token_file))) if token_file else ()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _among(digest: bytes, known: tuple[bytes, ...]) -> bool:
    """Takes as long whichever token matches, and however much of it."""
    return sum(hmac.compare_digest(digest, each) for each in known) > 0
