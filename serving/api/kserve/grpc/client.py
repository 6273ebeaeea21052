"""The small blocking client behind `stc infer` and `stc demo`."""

import ssl
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from npu.errors import NpuError, quoted
from serving.api.kserve.grpc.codec import decode_tensors, encode_tensors
from serving.api.kserve.grpc.protocol import METHODS, Message
from serving.api.kserve.responses import Fields
from serving.core.tensors import ALL_DTYPES, Tensors, as_bytes
from serving.security.tls import trust

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # gRPC would send even a call to 127.0.0.1 through $http_proxy.
    ("grpc.enable_http_proxy", 0),
    # So that a daemon that dies without closing its connection ends the call.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)

# No other call has a limit: metadata may wait for a load on demand, and inference for the compiler.
_PROBE_TIMEOUT_S = 10


class Client:
    """Talks to the daemon at `HOST:PORT`. Whatever goes wrong there is an NpuError here."""

    def __init__(self, server: str, token: str | None = None, tls_ca: Path | None = None) -> None:
        if server.startswith(("http://", "https://", "grpc://")):
            raise NpuError(f"expected the daemon's gRPC port as HOST:PORT, got {quoted(server)}")
        self._server = server
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        if tls_ca is None:
            self._channel = grpc.insecure_channel(server, _OPTIONS)
        else:  # gRPC would not say what is wrong with the file, so Python reads it first.
            authorities = trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tls_ca)
            credentials = grpc.ssl_channel_credentials(authorities)
            self._channel = grpc.secure_channel(server, credentials, _OPTIONS)

    def input_types(self, model: str) -> dict[str, np.dtype[Any] | None]:
        metadata = self._call("ModelMetadata", {"name": model})
        return {tensor.name: ALL_DTYPES.get(tensor.datatype) for tensor in metadata.inputs}

    def infer(self, model: str, inputs: Tensors) -> Tensors:
        inputs = {k: as_bytes(x) if x.dtype.kind in "OSU" else x for k, x in inputs.items()}
        entries, raw_contents = encode_tensors(inputs)
        request = {"model_name": model, "inputs": entries, "raw_input_contents": raw_contents}
        response = self._call("ModelInfer", request)
        return decode_tensors(response.outputs, response.raw_output_contents)

    def close(self) -> None:
        self._channel.close()

    def _call(self, name: str, request: Fields) -> Message:
        try:
            return self._send(name, request)
        except UnicodeEncodeError as error:
            raise NpuError(f"expected a name in UTF-8, got {quoted(error.object)}") from None
        except grpc.RpcError as error:
            raise NpuError(self._explain(error)) from error

    def _send(self, name: str, request: Fields, timeout_s: float | None = None) -> Message:
        method = METHODS[name]
        send = method.stub(self._channel)
        return send(method.request(**request), timeout=timeout_s, metadata=self._metadata)

    def _explain(self, error: grpc.RpcError) -> str:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return f"{error.details()}; give one of the daemon's tokens with --token-file"
        if error.code() == grpc.StatusCode.UNAVAILABLE and not self._is_live():
            return (
                f"no daemon is available at {self._server}: {error.details()}; "
                "check that this is its gRPC port, and whether it needs --tls-ca"
            )
        return error.details() or error.code().name

    def _is_live(self) -> bool:
        """A full queue is UNAVAILABLE too."""
        try:
            return bool(self._send("ServerLive", {}, _PROBE_TIMEOUT_S).live)
        except grpc.RpcError:
            return False
