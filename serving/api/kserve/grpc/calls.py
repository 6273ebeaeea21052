"""What each unary call asks of the core, and who may make it."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from operator import attrgetter

from npu.errors import quoted
from serving.api.kserve.grpc.codec import (
    InferMessage,
    decode_parameters,
    decode_request,
    encode_tensors,
)
from serving.api.kserve.grpc.protocol import Fields, Message
from serving.core.data_plane import Core
from serving.errors import UnsupportedError

Translation = Callable[[Core, Message], Awaitable[Fields]]


class Access(Enum):
    PROBE = auto()  # The kubelet has no token to send.
    READ = auto()
    INFER = auto()  # As READ, but the metrics count each refusal.
    CONTROL = auto()


async def model_infer(core: Core, message: InferMessage) -> Fields:
    request = message.fields
    async with core.request(request.model_name, request.model_version) as model:
        entries, raw_contents = encode_tensors(await model.infer(decode_request(*message)))
        return {
            "model_name": model.name,
            "model_version": model.version,
            "id": request.id,
            "outputs": entries,
            "raw_output_contents": raw_contents,
        }


async def _server_live(_core: Core, _request: Message) -> Fields:
    return {"live": True}


async def _server_ready(core: Core, _: Message) -> Fields:
    return {"ready": core.ready}


async def _model_ready(core: Core, request: Message) -> Fields:
    return {"ready": core.model_ready(request.name, request.version)}


async def _server_metadata(core: Core, _: Message) -> Fields:
    return core.server_metadata()


async def _model_metadata(core: Core, request: Message) -> Fields:
    return await core.metadata(request.name, request.version)


async def _model_config(core: Core, request: Message) -> Fields:
    return {"config": await core.config(request.name, request.version)}


async def _model_statistics(core: Core, request: Message) -> Fields:
    return {"model_stats": core.statistics(request.name, request.version)}


async def _index(core: Core, request: Message) -> Fields:
    _refuse_named_repository(request)
    return {"models": await core.index(request.ready)}


async def _load(core: Core, request: Message) -> Fields:
    _refuse_named_repository(request)
    await core.load(request.model_name, decode_parameters(request.parameters))
    return {}


async def _unload(core: Core, request: Message) -> Fields:
    _refuse_named_repository(request)
    await core.unload(request.model_name)
    return {}


def _refuse_named_repository(request: Message) -> None:
    if name := request.repository_name:
        raise UnsupportedError(f"expected an empty repository_name, got {quoted(name)}")


UNARY_CALLS: dict[str, tuple[Access, Translation]] = {
    "ServerLive": (Access.PROBE, _server_live),
    "ServerReady": (Access.PROBE, _server_ready),
    "ModelReady": (Access.PROBE, _model_ready),
    "ServerMetadata": (Access.READ, _server_metadata),
    "ModelMetadata": (Access.READ, _model_metadata),
    "ModelConfig": (Access.READ, _model_config),
    "ModelStatistics": (Access.READ, _model_statistics),
    "RepositoryIndex": (Access.READ, _index),
    "ModelInfer": (Access.INFER, model_infer),
    "RepositoryModelLoad": (Access.CONTROL, _load),
    "RepositoryModelUnload": (Access.CONTROL, _unload),
}

# The calls that another daemon may answer, and the model that a request is about.
MODEL_OF: dict[str, Callable[[Message], str]] = {
    "ModelInfer": attrgetter("fields.model_name"),
    "ModelReady": attrgetter("name"),
    "ModelMetadata": attrgetter("name"),
    "ModelConfig": attrgetter("name"),
    "ModelStatistics": attrgetter("name"),
}
