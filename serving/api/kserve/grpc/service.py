"""The gRPC server: hands each call to the data plane, and turns errors into status codes."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakSet

import grpc
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from daemonkit.address import Address
from daemonkit.descriptors import Method
from npu.errors import NpuError
from serving.api.kserve.grpc.calls import GrpcCall, Respond, model_infer, unary_calls
from serving.api.kserve.grpc.health import HEALTH_SERVICE, HealthService
from serving.api.kserve.grpc.protocol import INFER, METHODS, POOL, SERVICE, Message, parse
from serving.api.kserve.grpc.sockets import hang_up
from serving.api.kserve.grpc.stream import answer_stream
from serving.core.connection_limits import ConnectionLimits
from serving.dataplane.plane import DataPlane
from serving.errors import Outcome, outcome_of
from serving.peers.links import FORWARDED_HEADER, OUTCOME_HEADER, PING_INTERVAL_S, PeerReply
from serving.security.credentials import Credentials
from serving.security.tls import Tls

STATUS_CODES = {
    Outcome.OK: grpc.StatusCode.OK,
    Outcome.INVALID_INPUT: grpc.StatusCode.INVALID_ARGUMENT,
    Outcome.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Outcome.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Outcome.QUEUE_FULL: grpc.StatusCode.UNAVAILABLE,  # The only code that KServe's client retries.
    Outcome.QUEUE_TIMEOUT: grpc.StatusCode.UNAVAILABLE,
    Outcome.MEMORY_FULL: grpc.StatusCode.UNAVAILABLE,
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

# When the daemon stops: how long a slow client has to take its answer, and then to read the end.
_SEND_GRACE_S = 10
_LINGER_S = 0.5

# Calls that gRPC holds until the event loop takes them. Past its default of 1,000, or after 30 s,
# it ends them as CANCELLED, which no client retries. A full queue says UNAVAILABLE.
MAX_PENDING_CALLS = 65_536
_PENDING_TIMEOUT_S = 3600

# Reflection lets grpcurl call without a .proto file. Its two versions differ only in name.
_REFLECTION = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
_REFLECTOR = ReflectionServicer([SERVICE.full_name, HEALTH_SERVICE], POOL)

_MAX_OPTION = 2**31 - 1  # gRPC's options are C integers.
_log = logging.getLogger(__name__)

_Handler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"
_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


@asynccontextmanager
async def serve_grpc(
    plane: DataPlane, address: Address, credentials: Credentials, limits: ConnectionLimits
) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_fault)
    options = [
        # gRPC refuses a message over this without telling us. The margin lets a request that is
        # merely too large be explained and counted, and still bounds memory.
        ("grpc.max_receive_message_length", min(2 * plane.inference_limit.max_bytes, _MAX_OPTION)),
        ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
        ("grpc.server_max_unrequested_time_in_server", _PENDING_TIMEOUT_S),
        # Otherwise a second daemon on the same port would quietly take half of the connections.
        ("grpc.so_reuseport", 0),
        # Peers send keepalive pings this often.
        ("grpc.http2.min_ping_interval_without_data_ms", PING_INTERVAL_S * 1000 // 2),
    ]
    if limits.max_age_s:  # gRPC's grace is endless by default, so that no call is cut.
        age_ms = math.ceil(min(_MAX_OPTION, limits.max_age_s * 1000))
        options.append(("grpc.max_connection_age_ms", age_ms))
    closing = asyncio.Event()
    service = _Service(plane, closing)
    handlers = [*service.handlers(), HealthService(plane, closing).handler()]
    server = grpc.aio.server(handlers=handlers, options=options)
    if credentials.tls is None:
        port = server.add_insecure_port(str(address))
    else:
        port = server.add_secure_port(str(address), _tls_credentials(credentials, credentials.tls))
    await server.start()
    try:
        yield Address(address.host, port)
    finally:
        closing.set()
        if calls := [each for each in service.calls if each]:
            await asyncio.wait(calls, timeout=_SEND_GRACE_S)
        await asyncio.sleep(_LINGER_S)
        hang_up(port)
        await server.stop(_LINGER_S)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a send fails before it has heard that the caller left.

    Any caller could fill the log with those. The error's class has no public name.
    """
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def _tls_credentials(credentials: Credentials, first: Tls) -> grpc.ServerCredentials:
    """gRPC asks before each handshake whether there are new ones."""
    in_use = first

    def configuration(tls: Tls) -> grpc.ServerCertificateConfiguration:
        pair = (tls.private_key, tls.certificate_chain)
        return grpc.ssl_server_certificate_configuration([pair], tls.client_ca)

    def renewed() -> Any:
        nonlocal in_use
        if (tls := credentials.tls) is None or tls is in_use:
            return None
        return configuration(in_use := tls)

    return grpc.dynamic_ssl_server_credentials(
        configuration(first), renewed, require_client_authentication=first.client_ca is not None
    )


@dataclass(frozen=True)
class _Service:
    plane: DataPlane
    closing: asyncio.Event
    # A call's task outlives its handler, until the response is sent.
    calls: WeakSet[Any] = field(default_factory=WeakSet)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        unary = unary_calls(self.plane)
        inference = {name: self._unary(METHODS[name], each) for name, each in unary.items()}
        inference["ModelStreamInfer"] = self._stream(self._stream_inferences)
        reflection = {"ServerReflectionInfo": self._stream(self._stream_reflection)}
        services = {SERVICE.full_name: inference} | dict.fromkeys(_REFLECTION, reflection)
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    def _unary(self, method: Method, respond: Respond) -> _Handler:
        async def handle(data: bytes, context: _Context) -> bytes:
            self.calls.add(asyncio.current_task())
            try:
                result = await respond(GrpcCall(context, method, data))
                if isinstance(result, PeerReply):
                    return result.body
                return _serialized(method.response(**result))
            except Exception as error:
                _fail(context, error)
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _stream(self, serve: Callable[[_Context], Awaitable[None]]) -> _Handler:
        async def handle(_: Any, context: _Context) -> None:
            self.calls.add(asyncio.current_task())
            try:
                await serve(context)
            except NpuError as error:
                _fail(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _stream_reflection(self, context: _Context) -> None:
        await self.plane.query(
            lambda *_: answer_stream(context, _reflect, self.closing), GrpcCall(context)
        )

    async def _stream_inferences(self, context: _Context) -> None:
        infer = self.plane.open_stream(model_infer, GrpcCall(context))
        await answer_stream(context, partial(_infer_in_stream, infer, context), self.closing)


async def _infer_in_stream(infer: Respond, context: _Context, data: bytes) -> bytes:
    """An error answers its own request, and the stream goes on."""
    call, response = GrpcCall(context, INFER, data), METHODS["ModelStreamInfer"].response
    try:
        result = await infer(call)
        if isinstance(result, PeerReply):
            message = response()
            message.infer_response.ParseFromString(result.body)
        else:
            message = response(infer_response=result)
    except Exception as error:
        request_id = call.message.id if call.message else ""
        message = response(error_message=_explain(error), infer_response={"id": request_id})
    # Clients written for decoupled models, which give several responses, wait for this mark.
    message.infer_response.parameters["triton_final_response"].bool_param = True
    return _serialized(message)


async def _reflect(data: bytes) -> bytes:
    request = parse(ServerReflectionRequest, data)
    (response,) = _REFLECTOR.ServerReflectionInfo(iter([request]), None)
    return _serialized(response)


def _serialized(message: Message) -> bytes:
    data: bytes = message.SerializeToString()
    return data


def _fail(context: _Context, error: Exception) -> None:
    outcome = outcome_of(error)
    context.set_code(STATUS_CODES[outcome])
    context.set_details(_explain(error))
    if GrpcCall(context).header(FORWARDED_HEADER) is not None:
        context.set_trailing_metadata(((OUTCOME_HEADER, outcome.value),))


def _explain(error: Exception) -> str:
    """What the caller is told. The daemon's own faults go to the log instead."""
    if not isinstance(error, NpuError):
        _log.error("a gRPC call failed", exc_info=error)
        return "internal error; see the daemon's log"
    encoded = str(error).encode(errors="replace")
    ellipsis = "..." if len(encoded) > _MAX_DETAILS_BYTES else ""
    return encoded[:_MAX_DETAILS_BYTES].decode(errors="ignore") + ellipsis
