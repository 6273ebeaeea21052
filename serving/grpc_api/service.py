"""The gRPC adapter: turns messages into calls of the core, and errors into status codes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2_grpc

from npu.errors import InputError, NpuError
from npu.hardware.spec import MIB
from npu.runtime.signature import TensorInfo
from serving.address import Address
from serving.core import Core
from serving.errors import Outcome, outcome_of
from serving.grpc_api.codec import decode_request, encode_tensors
from serving.grpc_api.health import HealthService
from serving.grpc_api.protocol import CALLS, SERVICE, Call, Fields, Message
from serving.tensors import DATATYPES

STATUS_CODES = {
    Outcome.OK: grpc.StatusCode.OK,
    Outcome.INVALID_INPUT: grpc.StatusCode.INVALID_ARGUMENT,
    Outcome.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Outcome.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Outcome.QUEUE_FULL: grpc.StatusCode.UNAVAILABLE,  # The only code that KServe's client retries.
    Outcome.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Outcome.OUT_OF_MEMORY: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Outcome.DEVICE_ERROR: grpc.StatusCode.UNAVAILABLE,
    Outcome.CANCELLED: grpc.StatusCode.CANCELLED,
    Outcome.INTERNAL_ERROR: grpc.StatusCode.INTERNAL,
}

_OPTIONS = (
    ("grpc.max_receive_message_length", 64 * MIB),
    # Otherwise a second daemon on the same port would quietly take half of the connections.
    ("grpc.so_reuseport", 0),
)

# Clients drop a status of over 8 KiB, and percent-encoding may triple the message.
_MAX_DETAILS_BYTES = 2000

# When it stops, gRPC ends the calls it has not yet handed to us with CANCELLED, which no client
# retries: 14 of 16 busy callers got that. This pause lets the drained core refuse them instead.
_LINGER_S = 0.5

# How long a slow client then has to read its answer.
_SEND_GRACE_S = 10

_DISTRIBUTION = "stream-npu"
_log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_grpc(core: Core, address: Address) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded."""
    server = grpc.aio.server(handlers=[_Service(core).handlers()], options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(core), server)
    port = server.add_insecure_port(str(address))
    await server.start()
    try:
        yield Address(address.host, port)
    finally:
        await asyncio.sleep(_LINGER_S)
        await server.stop(_SEND_GRACE_S)


class _Service:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._release = version(_DISTRIBUTION)

    def handlers(self) -> grpc.GenericRpcHandler:
        answers = {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ModelReady": self._model_ready,
            "ServerMetadata": self._server_metadata,
            "ModelMetadata": self._model_metadata,
            "ModelInfer": self._model_infer,
        }
        handlers = {name: _handler(call, answers[name]) for name, call in CALLS.items()}
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    async def _server_live(self, _: Message) -> Fields:
        return {"live": True}

    async def _server_ready(self, _: Message) -> Fields:
        return {"ready": self._core.ready}

    async def _model_ready(self, request: Message) -> Fields:
        return {"ready": self._core.model_ready(request.name, request.version)}

    async def _server_metadata(self, _: Message) -> Fields:
        return {"name": _DISTRIBUTION, "version": self._release}

    async def _model_metadata(self, request: Message) -> Fields:
        model = self._core.find(request.name, request.version)
        return {
            "name": model.name,
            "versions": [model.version],
            "platform": "onnx_onnxv1",
            "inputs": [_tensor_metadata(info) for info in model.inputs],
            "outputs": [_tensor_metadata(info) for info in model.outputs],
        }

    async def _model_infer(self, request: Message) -> Fields:
        with self._core.request(request.model_name, request.model_version) as model:
            inputs, output_names = decode_request(request)
            entries, raw_contents = encode_tensors(await model.scheduler.run(inputs, output_names))
        return {
            "model_name": model.name,
            "model_version": model.version,
            "id": request.id,
            "outputs": entries,
            "raw_output_contents": raw_contents,
        }


def _tensor_metadata(info: TensorInfo) -> Fields:
    shape = [size if isinstance(size, int) else -1 for size in info.shape]
    return {"name": info.name, "datatype": DATATYPES[info.dtype], "shape": shape}


def _handler(
    call: Call, answer: Callable[[Message], Awaitable[Fields]]
) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        try:
            response: bytes = call.response(**await answer(_parse(call, data))).SerializeToString()
            return response
        except NpuError as error:
            context.set_code(STATUS_CODES[outcome_of(error)])
            context.set_details(_shortened(str(error)))
        except Exception:
            _log.exception("%s failed", call.path)
            context.set_code(grpc.StatusCode.INTERNAL)
            context.set_details("internal error; see the daemon's log")
        return b""

    return grpc.unary_unary_rpc_method_handler(handle)


def _parse(call: Call, data: bytes) -> Message:
    """Left to gRPC, a message that does not parse would count as the daemon's fault."""
    try:
        return call.request.FromString(data)
    except DecodeError:
        raise InputError(f"the request is not a {call.request.__name__}") from None


def _shortened(details: str) -> str:
    encoded = details.encode(errors="replace")
    if len(encoded) <= _MAX_DETAILS_BYTES:
        return details
    return encoded[:_MAX_DETAILS_BYTES].decode(errors="ignore") + "..."
