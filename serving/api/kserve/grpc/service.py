"""The gRPC server: admits each call, hands it to the core, and turns errors into status codes."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakSet

import grpc

from daemonkit.address import Address
from npu.errors import NpuError
from serving.api.kserve.grpc.calls import MODEL_OF, UNARY_CALLS, Access, model_infer
from serving.api.kserve.grpc.codec import InferMessage
from serving.api.kserve.grpc.health import HealthService
from serving.api.kserve.grpc.protocol import CALLS, SERVICE, Call, Fields, Message, parse
from serving.api.kserve.grpc.reflection import REFLECTION_SERVICES, reflect
from serving.api.kserve.grpc.sockets import hang_up
from serving.api.kserve.grpc.stream import answer_stream
from serving.api.security import Security, Tls
from serving.core.data_plane import Core
from serving.core.request_limits import size_limit, too_large
from serving.errors import Outcome, outcome_of
from serving.peers.forwarder import Forwarder
from serving.peers.links import (
    FORWARDED_HEADER,
    OUTCOME_HEADER,
    PING_INTERVAL_S,
    GrpcLink,
    Reply,
    Request,
)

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

# When the daemon stops: how long a slow client has to take its answer, and then to read the end.
_SEND_GRACE_S = 10
_LINGER_S = 0.5

# Calls that gRPC holds until the event loop takes them. Past its default of 1,000, or after 30 s,
# it ends them as CANCELLED, which no client retries. A full queue says UNAVAILABLE.
MAX_PENDING_CALLS = 65_536
_PENDING_PATIENCE_S = 3600

_MAX_OPTION = 2**31 - 1  # gRPC's options are C integers.
_PASSED_ON = ("authorization", FORWARDED_HEADER)
_INFER = "ModelInfer"
_STREAM = CALLS["ModelStreamInfer"]
_log = logging.getLogger(__name__)

_Handler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"
_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


@asynccontextmanager
async def serve_grpc(
    core: Core,
    address: Address,
    *,
    forwarder: Forwarder | None,
    security: Security,
    max_request_bytes: int,
    max_connection_age_s: float,
) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_fault)
    options = [
        # gRPC refuses a message over this without telling us. The margin lets a request that is
        # merely too large be explained and counted, and still bounds memory.
        ("grpc.max_receive_message_length", min(2 * max_request_bytes, _MAX_OPTION)),
        ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
        ("grpc.server_max_unrequested_time_in_server", _PENDING_PATIENCE_S),
        # Otherwise a second daemon on the same port would quietly take half of the connections.
        ("grpc.so_reuseport", 0),
        # Daemons that forward ask this often whether we are still there.
        ("grpc.http2.min_ping_interval_without_data_ms", PING_INTERVAL_S * 1000 // 2),
    ]
    if max_connection_age_s:  # gRPC's grace is endless by default, so that no call is cut.
        age_ms = math.ceil(min(_MAX_OPTION, max_connection_age_s * 1000))
        options.append(("grpc.max_connection_age_ms", age_ms))
    closing = asyncio.Event()
    service = _Service(core, forwarder, security, max_request_bytes, closing)
    handlers = [*service.handlers(), HealthService(core, closing).handler()]
    server = grpc.aio.server(handlers=handlers, options=options)
    if security.tls is None:
        port = server.add_insecure_port(str(address))
    else:
        port = server.add_secure_port(str(address), _credentials(security, security.tls))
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


def _credentials(security: Security, first: Tls) -> grpc.ServerCredentials:
    """gRPC asks before each handshake whether there are new ones."""
    in_use = first

    def configuration(tls: Tls) -> grpc.ServerCertificateConfiguration:
        pair = (tls.private_key, tls.certificate_chain)
        return grpc.ssl_server_certificate_configuration([pair], tls.client_ca)

    def renewed() -> Any:
        nonlocal in_use
        if (tls := security.tls) is None or tls is in_use:
            return None
        return configuration(in_use := tls)

    return grpc.dynamic_ssl_server_credentials(
        configuration(first), renewed, require_client_authentication=first.client_ca is not None
    )


@dataclass(frozen=True)
class _Service:
    core: Core
    forwarder: Forwarder | None
    security: Security
    max_request_bytes: int
    closing: asyncio.Event
    # A call's task outlives its handler, until the answer is sent.
    calls: WeakSet[Any] = field(default_factory=WeakSet)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        inference = {name: self._unary(name) for name in UNARY_CALLS}
        inference["ModelStreamInfer"] = self._stream(Access.INFER, self._infer_in_stream)
        reflection = {"ServerReflectionInfo": self._stream(Access.READ, lambda _, x: reflect(x))}
        services = {SERVICE.full_name: inference} | dict.fromkeys(REFLECTION_SERVICES, reflection)
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    def _unary(self, name: str) -> _Handler:
        call, (access, translate) = CALLS[name], UNARY_CALLS[name]
        may_forward = self.forwarder is not None and name in MODEL_OF

        async def handle(data: bytes, context: _Context) -> bytes:
            self.calls.add(asyncio.current_task())
            try:
                self._authorize(access, context)
                request = self._parse(access, call, data)
                if may_forward and (reply := await self._forward(name, request, data, context)):
                    return reply.body
                return _serialized(call, await translate(self.core, request))
            except Exception as error:
                _fail(context, error)
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _stream(
        self, access: Access, answer: Callable[[_Context, bytes], Coroutine[Any, Any, bytes]]
    ) -> _Handler:
        async def handle(_: Any, context: _Context) -> None:
            self.calls.add(asyncio.current_task())
            try:
                self._authorize(access, context)
                await answer_stream(context, partial(answer, context), self.closing)
            except NpuError as error:
                _fail(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _infer_in_stream(self, context: _Context, data: bytes) -> bytes:
        """An error answers its own request, and the stream goes on."""
        request_id, stream_reply = "", _STREAM.response
        try:
            request = self._parse(Access.INFER, _STREAM, data)
            request_id = request.fields.id
            if self.forwarder and (reply := await self._forward(_INFER, request, data, context)):
                message = stream_reply()
                message.infer_response.ParseFromString(reply.body)
            else:
                message = stream_reply(infer_response=await model_infer(self.core, request))
        except Exception as error:
            message = stream_reply(error_message=_explain(error), infer_response={"id": request_id})
        # Clients written for models that give several answers wait for this mark.
        message.infer_response.parameters["triton_final_response"].bool_param = True
        serialized: bytes = message.SerializeToString()
        return serialized

    async def _forward(
        self, name: str, request: Message, data: bytes, context: _Context
    ) -> Reply | None:
        """Another daemon's answer, if this one cannot run the model and that one can."""
        if self.forwarder is None or self.core.can_run(model := MODEL_OF[name](request)):
            return None
        headers = {key: str(value) for key, value in _headers(context).items() if key in _PASSED_ON}
        onward = Request(model, CALLS[name].path, data, headers, is_inference=name == _INFER)
        return await self.forwarder.forward(GrpcLink, onward)

    def _authorize(self, access: Access, context: _Context) -> None:
        control = access is Access.CONTROL
        if access is Access.PROBE or not (control or self.security.has_inference_token):
            return
        header = _headers(context).get("authorization", "")
        try:
            self.security.check(str(header), control=control)
        except NpuError as error:
            self._count(access, error)
            raise

    def _parse(self, access: Access, call: Call, data: bytes) -> Message:
        is_inference = access is Access.INFER
        try:
            if len(data) > (limit := size_limit(self.max_request_bytes, is_inference=is_inference)):
                raise too_large(limit, len(data), is_inference=is_inference)
            return InferMessage.parse(data) if is_inference else parse(call.request, data)
        except NpuError as error:
            self._count(access, error)
            raise

    def _count(self, access: Access, refusal: NpuError) -> None:
        if access is Access.INFER:
            self.core.count_refusal(outcome_of(refusal))


def _serialized(call: Call, response: Fields) -> bytes:
    data: bytes = call.response(**response).SerializeToString()
    return data


def _headers(context: _Context) -> dict[str, str | bytes]:
    return dict(context.invocation_metadata() or ())


def _fail(context: _Context, error: Exception) -> None:
    outcome = outcome_of(error)
    context.set_code(STATUS_CODES[outcome])
    context.set_details(_explain(error))
    if FORWARDED_HEADER in _headers(context):
        context.set_trailing_metadata(((OUTCOME_HEADER, outcome.value),))


def _explain(error: Exception) -> str:
    """What the caller is told. The daemon's own faults go to the log instead."""
    if not isinstance(error, NpuError):
        _log.error("a gRPC call failed", exc_info=error)
        return "internal error; see the daemon's log"
    encoded = str(error).encode(errors="replace")
    ellipsis = "..." if len(encoded) > _MAX_DETAILS_BYTES else ""
    return encoded[:_MAX_DETAILS_BYTES].decode(errors="ignore") + ellipsis
