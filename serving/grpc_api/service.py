"""The gRPC server: admits each call, hands it to the core, and turns errors into status codes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health_pb2_grpc

from npu.errors import NpuError
from serving.address import Address
from serving.core import Core
from serving.errors import Outcome, TooLargeError, outcome_of
from serving.grpc_api.calls import UNARY_CALLS, Access, Translation, model_infer
from serving.grpc_api.codec import InferMessage
from serving.grpc_api.health import HealthService
from serving.grpc_api.protocol import CALLS, SERVICE, Call, Fields, Message, parse
from serving.grpc_api.reflection import REFLECTION_SERVICES, reflect
from serving.grpc_api.stream import Answer, answer_stream
from serving.security import Security, Tls

STATUS_CODES = {
    Outcome.OK: grpc.StatusCode.OK,
    Outcome.INVALID_INPUT: grpc.StatusCode.INVALID_ARGUMENT,
    Outcome.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Outcome.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Outcome.QUEUE_FULL: grpc.StatusCode.UNAVAILABLE,  # The only code that KServe's client retries.
    Outcome.QUEUE_TIMEOUT: grpc.StatusCode.UNAVAILABLE,
    Outcome.MODEL_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Outcome.BAD_MODEL: grpc.StatusCode.INVALID_ARGUMENT,
    Outcome.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Outcome.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Outcome.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Outcome.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Outcome.OUT_OF_MEMORY: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Outcome.DEVICE_ERROR: grpc.StatusCode.UNAVAILABLE,
    Outcome.CANCELLED: grpc.StatusCode.CANCELLED,
    Outcome.INTERNAL_ERROR: grpc.StatusCode.INTERNAL,
}

# Clients drop a status of over 8 KiB, and percent-encoding may triple the message.
_MAX_DETAILS_BYTES = 2000

# When it stops, gRPC ends the calls it has not yet handed to us with CANCELLED, which no client
# retries: 14 of 16 busy callers got that. This pause lets the drained core refuse them instead.
_LINGER_S = 0.5

# How long a slow client then has to read its answer.
_SEND_GRACE_S = 10

_MAX_MESSAGE_BYTES = 2**31 - 1  # gRPC's options are C integers.
_STREAM = CALLS["ModelStreamInfer"]
_log = logging.getLogger(__name__)

_Handler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"
_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


@asynccontextmanager
async def serve_grpc(
    core: Core, address: Address, *, security: Security, max_request_bytes: int
) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded."""
    options = (
        # gRPC refuses a message over this without telling us. The margin lets a request that is
        # merely too large be explained and counted, and still bounds memory.
        ("grpc.max_receive_message_length", min(2 * max_request_bytes, _MAX_MESSAGE_BYTES)),
        # Otherwise a second daemon on the same port would quietly take half of the connections.
        ("grpc.so_reuseport", 0),
    )
    closing = asyncio.Event()
    service = _Service(core, security, max_request_bytes, closing)
    server = grpc.aio.server(handlers=service.handlers(), options=options)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(core, closing), server)
    if security.tls is None:
        port = server.add_insecure_port(str(address))
    else:
        port = server.add_secure_port(str(address), _credentials(security.tls))
    await server.start()
    try:
        yield Address(address.host, port)
    finally:
        await asyncio.sleep(_LINGER_S)
        closing.set()
        await server.stop(_SEND_GRACE_S)


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials(
        [(tls.private_key, tls.certificate_chain)],
        root_certificates=tls.client_ca,
        require_client_auth=tls.client_ca is not None,
    )


@dataclass(frozen=True)
class _Service:
    core: Core
    security: Security
    max_request_bytes: int
    closing: asyncio.Event

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        inference = {name: self._unary(CALLS[name], *how) for name, how in UNARY_CALLS.items()}
        inference["ModelStreamInfer"] = self._stream(Access.INFER, self._infer_in_stream)
        reflection = {"ServerReflectionInfo": self._stream(Access.READ, reflect)}
        services = {SERVICE.full_name: inference} | dict.fromkeys(REFLECTION_SERVICES, reflection)
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    def _unary(self, call: Call, access: Access, translate: Translation) -> _Handler:
        async def handle(data: bytes, context: _Context) -> bytes:
            try:
                self._authorize(access, context)
                request = self._parse(access, call, data)
                return _serialized(call, await translate(self.core, request))
            except Exception as error:
                _fail(context, error)
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _stream(self, access: Access, answer: Answer) -> _Handler:
        async def handle(_: Any, context: _Context) -> None:
            try:
                self._authorize(access, context)
                await answer_stream(context, answer, self.closing)
            except NpuError as error:
                _fail(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _infer_in_stream(self, data: bytes) -> bytes:
        """An error answers its own request, and the stream goes on."""
        request_id = ""
        try:
            request = self._parse(Access.INFER, _STREAM, data)
            request_id = request.fields.id
            response, problem = await model_infer(self.core, request), ""
        except Exception as error:
            response, problem = {"id": request_id}, _explain(error)
        # Clients written for models that give several answers wait for this mark.
        response["parameters"] = {"triton_final_response": {"bool_param": True}}
        return _serialized(_STREAM, {"error_message": problem, "infer_response": response})

    def _authorize(self, access: Access, context: _Context) -> None:
        control = access is Access.CONTROL
        if access is Access.PROBE or not (control or self.security.has_inference_token):
            return
        header = dict(context.invocation_metadata() or ()).get("authorization", "")
        try:
            self.security.check(str(header), control=control)
        except NpuError as error:
            self._count(access, error)
            raise

    def _parse(self, access: Access, call: Call, data: bytes) -> Message:
        try:
            if len(data) > self.max_request_bytes:
                raise TooLargeError(
                    f"expected a request of at most {self.max_request_bytes} bytes, "
                    f"got {len(data)}; see --max-request-bytes"
                )
            return InferMessage.parse(data) if access is Access.INFER else parse(call.request, data)
        except NpuError as error:
            self._count(access, error)
            raise

    def _count(self, access: Access, refusal: NpuError) -> None:
        if access is Access.INFER:
            self.core.count_refusal(outcome_of(refusal))


def _serialized(call: Call, response: Fields) -> bytes:
    data: bytes = call.response(**response).SerializeToString()
    return data


def _fail(context: _Context, error: Exception) -> None:
    context.set_code(STATUS_CODES[outcome_of(error)])
    context.set_details(_explain(error))


def _explain(error: Exception) -> str:
    """What the caller is told. The daemon's own faults go to the log instead."""
    if not isinstance(error, NpuError):
        _log.error("a gRPC call failed", exc_info=error)
        return "internal error; see the daemon's log"
    encoded = str(error).encode(errors="replace")
    ellipsis = "..." if len(encoded) > _MAX_DETAILS_BYTES else ""
    return encoded[:_MAX_DETAILS_BYTES].decode(errors="ignore") + ellipsis
