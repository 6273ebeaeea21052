"""The gRPC server: hands each call to the data plane, and turns errors into status codes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import grpc
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from daemonkit.address import Address
from daemonkit.descriptors import Method
from npu.errors import NpuError
from npu.memory_budget import SMALL_BYTES
from serving.api.converter import Converter
from serving.api.kserve.grpc import codec, health
from serving.api.kserve.grpc.call import GrpcCall, Rpc
from serving.api.kserve.grpc.calls import Respond, as_message, model_infer, unary_calls
from serving.api.kserve.grpc.connections import Connections
from serving.api.kserve.grpc.health import HEALTH_SERVICE
from serving.api.kserve.grpc.options import server_options
from serving.api.kserve.grpc.protocol import INFER, METHODS, POOL, SERVICE, STREAM_INFER, Message
from serving.api.kserve.grpc.sockets import Sockets
from serving.api.kserve.grpc.stream import MAX_UNANSWERED, answer_stream
from serving.api.kserve.responses import Fields
from serving.core.connection_limits import ConnectionLimits
from serving.dataplane.plane import DataPlane
from serving.errors import Outcome, RelayedError, ShuttingDownError, outcome_of
from serving.peers.links import FORWARDED_HEADER, OUTCOME_HEADER, SIZE_HEADER, PeerReply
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

# Slow readers are cut off when the daemon has this long left.
_STOP_MARGIN_S = 0.7
# How long callers have to read the end of their calls, and then of their connections.
_LINGER_S, _STOP_POLL_S = 0.5, 0.01
_AGE_JITTER = 1.1  # gRPC lets a connection live up to this much longer than its maximum age.

# Reflection lets grpcurl call without a .proto file. Its two versions differ only in name.
_REFLECTION = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
_REFLECTOR = ReflectionServicer([SERVICE.full_name, HEALTH_SERVICE], POOL)
_REFLECT = Method("", ServerReflectionRequest, ServerReflectionResponse)

_log = logging.getLogger(__name__)

_Handler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"
_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


@asynccontextmanager
async def serve_grpc(
    plane: DataPlane, address: Address, credentials: Credentials, limits: ConnectionLimits
) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_fault)
    # gRPC refuses a message over this without telling us. The margin lets a request that is merely
    # too large be explained and counted.
    max_message_bytes = 2 * plane.inference_limit.max_bytes
    connections = Connections(plane.transfers, limits, max_message_bytes, _abort)
    with closing(Converter("grpc-codec")) as converter:
        service = _Service(plane, connections, converter, asyncio.Event())
        options = server_options(limits, max_message_bytes, connections.most_accepted)
        server = grpc.aio.server(handlers=service.handlers(), options=options)
        if tls := credentials.tls:
            port = server.add_secure_port(str(address), _tls_credentials(credentials, tls))
        else:
            port = server.add_insecure_port(str(address))
        connections.open(port)
        await server.start()
        try:
            yield Address(address.host, port)
        finally:
            await _stop(server, service)


async def outlast_connections(address: Address, limits: ConnectionLimits, most_s: float) -> None:
    """Return when its callers have left, if all their connections expire within `most_s`.

    Expiry is the one way in which grpcio sends a caller elsewhere without failing a call.
    """
    if 0 < (age_s := limits.max_age_s * _AGE_JITTER) <= most_s:
        sockets = Sockets(address.port)
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(age_s + _LINGER_S):
                await sockets.identify_new()
                while sockets.connected():
                    await asyncio.sleep(_LINGER_S)


async def _stop(server: grpc.aio.Server, service: "_Service") -> None:
    deadline_s = time.monotonic() + service.plane.time_left_s - _STOP_MARGIN_S

    def linger_s() -> float:
        return min(max(deadline_s - time.monotonic(), 5 * _STOP_POLL_S), _LINGER_S)

    service.closing.set()
    while service.connections.requests:
        error = ShuttingDownError()
        service.connections.abort_uploads(error)
        await asyncio.sleep(_STOP_POLL_S)
        if time.monotonic() >= deadline_s:
            break
    await asyncio.sleep(linger_s())
    service.connections.close()
    await server.stop(linger_s())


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
    connections: Connections
    converter: Converter
    closing: asyncio.Event

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        unary = unary_calls(self.plane)
        inference = {name: self._unary(METHODS[name], each) for name, each in unary.items()}
        inference["ModelStreamInfer"] = self._stream(self._stream_inferences)
        # Not the generated service, which demands every method of the version that is installed.
        checks = {
            "Check": self._unary(health.CHECK, partial(self.plane.probe, health.check)),
            "Watch": self._stream(self._stream_health),
        }
        reflection = {"ServerReflectionInfo": self._stream(self._stream_reflection)}
        services = {SERVICE.full_name: inference, HEALTH_SERVICE: checks}
        services |= dict.fromkeys(_REFLECTION, reflection)
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    def _rpc(self, context: _Context) -> Rpc:
        connection = self.connections.named(context.peer())
        return Rpc(context, connection, self.plane.transfers, self.converter)

    def _unary(self, method: Method, respond: Respond) -> _Handler:
        """To gRPC its request is a stream, or it would read the message before any check."""

        async def handle(_: Any, context: _Context) -> bytes:
            call = GrpcCall(rpc := self._rpc(context), method)
            rpc.connection.begin(context, 1, call.release)
            try:
                message = await respond(call)
                if not isinstance(message, bytes):
                    message = await _message(call, method, message)
                await _announce_size(call, context, message)
            except Exception as error:
                call.release()
                _fail(context, error)
                message = b""
            rpc.connection.begin_write(context, len(message))
            return message

        return grpc.stream_unary_rpc_method_handler(handle)

    def _stream(self, serve: Callable[[Rpc], Awaitable[object]]) -> _Handler:
        async def handle(_: Any, context: _Context) -> None:
            rpc = self._rpc(context)
            rpc.connection.begin(context, MAX_UNANSWERED, lambda: None)
            try:
                await serve(rpc)
            except NpuError as error:
                _fail(context, error)
            except grpc.aio.AbortError as error:  # gRPC raises it again.
                error.__traceback__ = None

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _stream_health(self, rpc: Rpc) -> None:
        watch = partial(health.watch, rpc, self.closing)
        await self.plane.probe(watch, GrpcCall(rpc, health.CHECK))

    async def _stream_reflection(self, rpc: Rpc) -> None:
        async def answer(call: GrpcCall) -> bytes:
            return cast(bytes, await self.plane.probe(_reflect, call))

        await self.plane.query(
            lambda *_: answer_stream(rpc, _REFLECT, answer, self.closing), GrpcCall(rpc)
        )

    async def _stream_inferences(self, rpc: Rpc) -> None:
        infer = self.plane.open_stream(model_infer, GrpcCall(rpc))
        await answer_stream(rpc, INFER, partial(_infer_in_stream, infer, rpc.context), self.closing)


async def _message(call: GrpcCall, method: Method, result: Fields | bytes | PeerReply) -> bytes:
    if isinstance(result, PeerReply):
        call.forget_request()
        was_unary = call.is_streamed and not call.may_stream
        return await as_message(call, [result.body]) if was_unary else result.body
    return result if isinstance(result, bytes) else _serialized(method.response(**result))


async def _announce_size(call: GrpcCall, context: _Context, message: bytes) -> None:
    if len(message) > SMALL_BYTES and call.header(FORWARDED_HEADER):
        await context.send_initial_metadata(((SIZE_HEADER, str(len(message))),))


async def _infer_in_stream(infer: Respond, context: _Context, call: GrpcCall) -> bytes:
    """An error answers its own request, and the stream goes on. A peer's has only one request."""
    try:
        message = await _message(call, INFER, await infer(call))
        await _announce_size(call, context, message)
        return message
    except Exception as error:
        if not call.has_sent:  # Or its parts may be waiting still.
            call.release()
        if call.header(FORWARDED_HEADER):
            raise RelayedError(outcome_of(error), _explain(error)) from None
        failure = STREAM_INFER.response(error_message=_explain(error))
        response = _serialized(INFER.response(id=call.id))
        return b"".join([_serialized(failure), *codec.in_stream([response])])


async def _reflect(_: object, call: GrpcCall) -> bytes:
    (response,) = _REFLECTOR.ServerReflectionInfo(iter([call.message]), None)
    return _serialized(response)


def _serialized(message: Message) -> bytes:
    data: bytes = message.SerializeToString()
    return data


def _fail(context: _Context, error: Exception) -> None:
    outcome = outcome_of(error)
    context.set_code(STATUS_CODES[outcome])
    context.set_details(_explain(error))
    if FORWARDED_HEADER in dict(context.invocation_metadata() or ()):
        context.set_trailing_metadata(((OUTCOME_HEADER, outcome.value),))


async def _abort(context: _Context, error: NpuError) -> None:
    _fail(context, error)
    try:
        await context.abort(STATUS_CODES[outcome_of(error)])
    except grpc.aio.BaseError as raised:  # Also if the call has ended meanwhile.
        raised.__traceback__ = None


def _explain(error: Exception) -> str:
    """What the caller is told. The daemon's own faults go to the log instead."""
    if not isinstance(error, NpuError):
        _log.error("a gRPC call failed", exc_info=error)
        return "internal error; see the daemon's log"
    error.__traceback__ = None  # Its frames have the body, and may be in a reference cycle.
    encoded = str(error).encode(errors="replace")
    ellipsis = "..." if len(encoded) > _MAX_DETAILS_BYTES else ""
    return encoded[:_MAX_DETAILS_BYTES].decode(errors="ignore") + ellipsis
