"""The daemon's certificates and tokens, kept up to date with their files."""

import asyncio
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

from npu.errors import NpuError
from serving.errors import ForbiddenError, UnauthenticatedError
from serving.security.tls import Tls
from serving.security.tokens import bearer_digest, is_among, read_digests

_RELOAD_INTERVAL_S = 1

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Credentials:
    """By default, plain text and open to all.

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

    async def watch_files(self) -> None:
        """Reload renewed certificates and tokens. While a file is invalid, keep the old ones."""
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
        inference, control = read_digests(self.token_file), read_digests(self.control_token_file)
        if set(inference) & set(control):
            raise NpuError(
                f"{self.token_file} and {self.control_token_file} share a token; "
                "model control needs its own"
            )
        self.tls, self._inference_digests, self._control_digests = tls, inference, control

    def ssl_context(self) -> ssl.SSLContext | None:
        """For a listener. Each new connection gets the current certificates."""

        def renew(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            if self.tls:
                connection.context = self.tls.server_context

        if self.tls is None:
            return None
        self.tls.server_context.sni_callback = renew
        return self.tls.server_context

    @property
    def has_tokens(self) -> bool:
        return bool(self._inference_digests or self._control_digests)

    @property
    def is_open(self) -> bool:
        """Whether whoever can connect may run models, under any host name."""
        return not (self._inference_digests or self.tls)

    def check(self, authorization: str | None, *, control: bool = False) -> bool:
        """Raise unless this Authorization header allows a call. A control token allows any.

        Returns whether the call may cause a load: it has a control token, or there are none.
        """
        digest = bearer_digest(authorization)
        if digest and is_among(digest, self._control_digests):
            return True
        if self._inference_digests or (control and self._control_digests):
            if not digest:
                raise UnauthenticatedError('expected the header "authorization: Bearer TOKEN"')
            if not is_among(digest, self._inference_digests):
                raise UnauthenticatedError("the token is not valid")
            if control:
                raise ForbiddenError("model control needs a token from --control-token-file")
        return not self._control_digests


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """A pipe, such as the shell's `<(...)`, has none: it cannot be read twice."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_ctime_ns, status.st_size) if S_ISREG(status.st_mode) else None
