"""Responses as the protocol's fields, which are HTTP's JSON and the arguments of a protobuf."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from serving.core.config import ModelConfig
from serving.core.interface import TensorMetadata
from serving.dataplane.call import Call
from serving.dataplane.local import LocalServer
from serving.models.model_control import IndexEntry
from serving.models.served import ServedModel
from serving.repository.config_file import ENSEMBLE, TEXT_BACKEND
from serving.repository.reporting import reported_config
from serving.telemetry.statistics import Duration

# A nested message is another dictionary.
Fields = dict[str, Any]

_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "schedule_policy",
    "sequence",
    "statistics",
)
# No response is cached, but perf_analyzer reads these two without checking that they are there.
_CACHE_STAGES = {"cache_hit": Duration(), "cache_miss": Duration()}


async def server_live(_server: LocalServer, _call: Call) -> Fields:
    return {"live": True}


async def server_metadata(server: LocalServer, _: Call) -> Fields:
    extensions = [*_EXTENSIONS, "model_repository"] if server.has_model_control else _EXTENSIONS
    return {"name": server.name, "version": server.release, "extensions": sorted(extensions)}


async def model_metadata(server: LocalServer, call: Call) -> Fields:
    model = await server.find_or_load(call.model, call.version, call.may_load)
    return {
        "name": model.name,
        "versions": [each.version for each in server.served(call.model, call.version)],
        "platform": _platform(model, server.spec(model.name).config),
        "inputs": list(map(_tensor, model.interface.inputs.values())),
        "outputs": list(map(_tensor, model.interface.outputs.values())),
    }


async def model_config(server: LocalServer, call: Call) -> Fields:
    model = await server.find_or_load(call.model, call.version, call.may_load)
    return reported_config(server.spec(model.name), model.interface, bool(model.generator))


async def model_statistics(server: LocalServer, call: Call) -> Fields:
    return {"model_stats": list(map(_statistics, server.served(call.model, call.version)))}


def index_entry(entry: IndexEntry) -> Fields:
    state = "READY" if entry.ready else "UNAVAILABLE"
    return {"name": entry.name, "version": entry.version, "state": state, "reason": entry.reason}


def _platform(model: ServedModel, config: ModelConfig) -> str:
    if config.steps:
        return ENSEMBLE
    if config.backend:
        return config.backend.name
    return TEXT_BACKEND if model.generator else _PLATFORM


def _tensor(tensor: TensorMetadata) -> Fields:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}


def _statistics(model: ServedModel) -> Fields:
    totals = model.statistics
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": round(totals.last_request_s * 1000),
        "inference_count": totals.rows,
        "execution_count": totals.runs,
        "inference_stats": _durations({**totals.stages, **_CACHE_STAGES}),
        "batch_stats": [
            {"batch_size": size, **_durations(stages)}
            for size, stages in sorted(totals.by_batch_size.items())
        ],
    }


def _durations(stages: Mapping[str, Duration]) -> Fields:
    return {name: asdict(duration) for name, duration in stages.items()}
