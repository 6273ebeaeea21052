"""Who may call the daemon: TLS, client certificates and bearer tokens, for every transport."""

import asyncio
import hashlib
import hmac
import logging
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG
from typing import NoReturn, Self

from npu.errors import NpuError
from npu.hardware.spec import MIB
from npu.text_files import read_text
from serving.errors import ForbiddenError, UnauthenticatedError

# Visible ASCII is all that both an HTTP header and gRPC metadata can carry.
_TOKEN = re.compile("[!-~]+")
MAX_TOKEN_FILE_BYTES = MIB
_RELOAD_INTERVAL_S = 1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Peers:
    """How other daemons are verified. By default: by the system's authorities, and by address."""

    name: str | None
    authorities: bytes | None
    context: ssl.SSLContext


@dataclass(frozen=True, eq=False)
class Tls:
    """The PEM files as gRPC takes them, and the same as a context for HTTP."""

    certificate_chain: bytes
    private_key: bytes = field(repr=False)
    client_ca: bytes | None
    context: ssl.SSLContext
    peers: Peers

    @classmethod
    def load(
        cls, cert: Path, key: Path, client_ca: Path | None, peer_ca: Path | None, name: str | None
    ) -> Self:
        def refuse_password() -> NoReturn:  # OpenSSL would ask for one at the terminal.
            raise NpuError(f"{key}: expected a private key without a password")

        chain, private_key = _read(cert), _read(key)
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            for context in (server, client):
                context.load_cert_chain(cert, key, refuse_password)
        except OSError as error:
            raise NpuError(f"{cert}, {key}: expected a PEM certificate and its key") from error
        if client_ca:
            server.verify_mode = ssl.CERT_REQUIRED
        if not peer_ca:
            client.load_default_certs()
        peers = Peers(name, trust(client, peer_ca) if peer_ca else None, client)
        clients = trust(server, client_ca) if client_ca else None
        return cls(chain, private_key, clients, server, peers)


@dataclass(eq=False)
class Security:
    """By default, plain text and open to all. Tokens are kept only as their SHA-256 digests.

    Every file is read and checked at once, so that a mistake stops the daemon before it listens.
    """

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    tls_peer_ca: Path | None = None
    tls_peer_name: str | None = None
    token_file: Path | None = None
    control_token_file: Path | None = None

    def __post_init__(self) -> None:
        self._load()

    async def follow_files(self) -> None:
        """Take up renewed certificates and tokens. While a file is wrong, the old ones hold."""
        while self._stamps:
            await asyncio.sleep(_RELOAD_INTERVAL_S)
            if self._stamp_files() != self._stamps:
                try:
                    await asyncio.to_thread(self._load)
                except NpuError as error:
                    _log.error("keeping the old certificates and tokens: %s", error)
                else:
                    _log.info("read the certificates and tokens again")

    def _stamp_files(self) -> list[tuple[int, int, int] | None]:
        return [_stamp(each) for each in vars(self).values() if isinstance(each, Path)]

    def _load(self) -> None:
        self._stamps = self._stamp_files()
        tls, others = None, (self.tls_client_ca, self.tls_peer_ca, self.tls_peer_name)
        if self.tls_cert and self.tls_key:
            tls = Tls.load(self.tls_cert, self.tls_key, *others)
        elif self.tls_cert or self.tls_key or any(others):
            raise NpuError("TLS needs both --tls-cert and --tls-key")
        inference, control = _digests(self.token_file), _digests(self.control_token_file)
        if set(inference) & set(control):
            raise NpuError(
                f"{self.token_file} and {self.control_token_file} share a token; "
                "model control needs its own"
            )
        self.tls, self._inference_digests, self._control_digests = tls, inference, control

    @property
    def has_inference_token(self) -> bool:
        return bool(self._inference_digests)

    @property
    def has_control_token(self) -> bool:
        return bool(self._control_digests)

    def ssl_context(self) -> ssl.SSLContext | None:
        """For a listener. Each new connection gets the certificates of its moment."""

        def renew(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            if self.tls:
                connection.context = self.tls.context

        if self.tls is None:
            return None
        self.tls.context.sni_callback = renew
        return self.tls.context

    def check(self, authorization: str | None, *, control: bool = False) -> None:
        """Raise unless this Authorization header allows a call. A control token allows any."""
        if not self.has_inference_token and not (control and self.has_control_token):
            return
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError('expected the header "authorization: Bearer TOKEN"')
        digest = _digest(token.strip())
        if _among(digest, self._control_digests):
            return
        if not _among(digest, self._inference_digests):
            raise UnauthenticatedError("the token is not valid")
        if control:
            raise ForbiddenError("model control needs a token from --control-token-file")


def read_tokens(path: Path) -> list[str]:
    """One a line, and at least one: an empty file must not leave the daemon open."""
    lines = [line.strip() for line in read_text(path, MAX_TOKEN_FILE_BYTES).split("\n")]
    for number, line in enumerate(lines, start=1):
        if line and not _TOKEN.fullmatch(line):
            raise NpuError(f"{path}, line {number}: expected a token of ASCII without spaces")
    if not any(lines):
        raise NpuError(f"{path}: expected a token on each line, got none")
    return [line for line in lines if line]


def trust(context: ssl.SSLContext, authorities: Path) -> bytes:
    """Make the context accept what these authorities signed, and return their certificates."""
    certificates = _read(authorities)
    try:
        context.load_verify_locations(authorities)
    except OSError as error:
        raise NpuError(f"{authorities}: expected PEM certificates") from error
    return certificates


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise NpuError(f"cannot read {path}: {error.strerror}") from error


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """A pipe, such as the shell's `<(...)`, has none: it cannot be read twice."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_ctime_ns, status.st_size) if S_ISREG(status.st_mode) else None


def _digests(token_file: Path | None) -> tuple[bytes, ...]:
    return tuple(map(_digest, read_tokens(token_file))) if token_file else ()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _among(digest: bytes, known: tuple[bytes, ...]) -> bool:
    """Takes as long whichever token matches, and however much of it."""
    return sum(hmac.compare_digest(digest, each) for each in known) > 0
