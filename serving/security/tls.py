"""Certificates, for the daemon's ports and for its connections to peers."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from npu.errors import NpuError


@dataclass(frozen=True, eq=False)
class Tls:
    """The PEM files as gRPC takes them, and the same as contexts for HTTP.

    By default, peers are verified by the system's authorities, and by their address.
    """

    certificate_chain: bytes
    private_key: bytes = field(repr=False)
    client_ca: bytes | None
    peer_ca: bytes | None
    peer_name: str | None
    server_context: ssl.SSLContext
    peer_context: ssl.SSLContext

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
        peers = trust(client, peer_ca) if peer_ca else None
        clients = trust(server, client_ca) if client_ca else None
        return cls(chain, private_key, clients, peers, name, server, client)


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
