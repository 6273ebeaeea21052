"""A gRPC call, or one message of a stream, as the data plane sees it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from daemonkit.descriptors import Method
from npu.errors import RunCancelledError
from npu.memory_budget import MemoryBudget
from serving.api.compression import inflate_body
from serving.api.converter import Converter
from serving.api.kserve.generation import TEXT_INPUT
from serving.api.kserve.grpc import codec, wire
from serving.api.kserve.grpc.connections import Connection
from serving.api.kserve.grpc.protocol import INFER, STREAM_INFER, Message, parse
from serving.api.kserve.parameters import SEQUENCE_ID, sequence_request
from serving.core.request import SequenceRequest
from serving.core.request_limits import SizeLimit
from serving.dataplane.call import Call
from serving.peers.links import FORWARDED_HEADER, STREAM_START, GrpcLink


@dataclass(slots=True)
class Rpc:
    """What the messages of one call share."""

    context: Any
    connection: Connection
    transfers: MemoryBudget
    converter: Converter

    async def read(self, is_optional: bool = False) -> bytes | None:
        return await self.connection.read(self.context, is_optional)

    async def write(self, message: bytes) -> None:
        self.connection.begin_write(self.context, len(message))
        await self.context.write(message)
        self.connection.end_write(self.context)


class GrpcCall(Call):
    """With no `method` it is the opening of a stream, which has only headers.

    A message of a stream comes with its `body`. A unary call's is read once it is authorised.
    """

    link = GrpcLink
    body: bytes
    message: Message = None
    split = wire.Split(b"")
    is_long = False  # To decode.
    id = ""
    least_bytes = 0  # To hold, however small it is.
    unsent_bytes = 0
    enqueue: Callable[["GrpcCall", bytes], None]  # Its stream sets these.
    take_turn: Callable[["GrpcCall"], Awaitable[None]]
    # Its model and its sequence's id, or () if it has none. None until it has been parsed.
    lane: tuple[object, ...] | None = None

    def __init__(self, rpc: Rpc, method: Method | None = None, body: bytes | None = None) -> None:
        super().__init__(rpc.transfers)
        self._rpc, self._method, self.convert = rpc, method, rpc.converter.run
        self.is_streamed, self.body = body is not None, body or b""

    @property
    def client_address(self) -> str:
        return str(self._rpc.context.peer())

    @property
    def path(self) -> str:
        if self.may_stream:
            return STREAM_INFER.path
        return self._method.path if self._method else ""

    def header(self, name: str) -> str | None:
        return dict(self._rpc.context.invocation_metadata() or ()).get(name)

    async def read(self, limit: SizeLimit) -> None:
        if not self._method:
            return
        if not self.is_streamed:
            if (body := await self._rpc.read()) is None:
                raise RunCancelledError("the call ended before its request had come")
            self.body = body
            del body
        if len(self.body) > limit.max_bytes:
            raise limit.error(len(self.body))
        if self._method is INFER:
            self.least_bytes = self._rpc.connection.least_held_bytes
        self.hold(max(len(self.body), self.least_bytes))
        if coding := _coding_of(self.body):
            await self.convert(True, inflate_body, self, coding, limit)
        if self._method is INFER:
            await self._parse_inference()
        else:
            self.message = message = parse(self._method.request, self.body)
            self.model = getattr(message, "name", "") or getattr(message, "model_name", "")
            self.version = getattr(message, "version", "")

    async def peek_sequence(self) -> SequenceRequest | None:
        if self._method is not INFER or SEQUENCE_ID not in self.message.parameters:
            return None
        return sequence_request(codec.decode_parameters(self.message.parameters))

    async def send(self, part: bytes) -> None:
        """`part` is a message of the call's stream."""
        self.hold_answer(self.unsent_bytes + len(part))
        self.unsent_bytes += len(part)
        if not self.has_sent and self.header(FORWARDED_HEADER):
            self.enqueue(self, STREAM_START)
        self.has_sent = True
        self.enqueue(self, part)

    def forget_request(self) -> None:
        self.body, self.message, self.split = b"", None, GrpcCall.split

    def release(self) -> None:
        self.message, self.split = None, GrpcCall.split
        super().release()

    async def _parse_inference(self) -> None:
        if split := wire.split_quickly(self.body):
            self.message, self.split = parse(INFER.request, split.description), split
        else:
            self.is_long = True
            self.message, self.split = await self.convert(True, codec.parse_request, self.body)
            self.hold(len(self.body) + codec.decoding_bytes(self.split))
        message = self.message
        self.model, self.version, self.id = message.model_name, message.model_version, message.id
        if self.is_streamed:  # A daemon that forwards it cannot know what kind of model it names.
            self.may_stream = any(each.name == TEXT_INPUT for each in message.inputs)
            sequence = await self.peek_sequence()
            self.lane = (self.model, sequence.id) if sequence else ()
            if sequence:
                await self.take_turn(self)


def _coding_of(message: bytes) -> str | None:
    """gRPC does not pass on the flag that says a message is compressed."""
    if message.startswith(b"\x1f\x8b"):  # As a tag, it has a wire type that does not exist.
        return "gzip"
    # As a tag, zlib's first byte is field 15, which no request has. The second is a checksum.
    is_zlib = message.startswith(b"\x78") and int.from_bytes(message[:2]) % 31 == 0
    return "deflate" if is_zlib else None
