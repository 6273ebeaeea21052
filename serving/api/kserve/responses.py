"""The core's dataclasses as the protocol's fields: HTTP's JSON, and the arguments of a protobuf."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from serving.core.metadata import Duration, IndexEntry, ModelStatistics
from serving.dataplane.call import Call
from serving.dataplane.local import LocalServer

# A nested message is another dictionary.
Fields = dict[str, Any]

_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "schedule_policy",
    "statistics",
)
# No response is cached, but perf_analyzer reads these two without checking that they are there.
_CACHE_STAGES = {"cache_hit": Duration(), "cache_miss": Duration()}


async def server_live(_server: LocalServer, _call: Call) -> Fields:
    return {"live": True}


async def server_metadata(server: LocalServer, _: Call) -> Fields:
    about = server.metadata
    extensions = [*_EXTENSIONS, "model_repository"] if about.has_model_control else _EXTENSIONS
    return {"name": about.name, "version": about.version, "extensions": sorted(extensions)}


async def model_metadata(server: LocalServer, call: Call) -> Fields:
    model = await server.model_metadata(call.model, call.version)
    return {
        "name": model.name,
        "versions": model.versions,
        "platform": _PLATFORM,
        "inputs": [asdict(each) for each in model.inputs],
        "outputs": [asdict(each) for each in model.outputs],
    }


async def model_config(server: LocalServer, call: Call) -> Fields:
    """Triton's ModelConfig, whose `dims` leave out the batch axis."""
    model = await server.model_metadata(call.model, call.version)
    first_axis = 1 if model.max_batch_size else 0
    config: Fields = {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": server.metadata.name,
        "max_batch_size": model.max_batch_size,
    }
    for role, tensors in (("input", model.inputs), ("output", model.outputs)):
        config[role] = [
            {"name": x.name, "data_type": f"TYPE_{x.datatype}", "dims": x.shape[first_axis:]}
            for x in tensors
        ]
    if model.batching:
        config["dynamic_batching"] = {
            "preferred_batch_size": model.batching.preferred_sizes,
            "max_queue_delay_microseconds": round(model.batching.max_delay_s * 1e6),
        }
    return config


async def model_statistics(server: LocalServer, call: Call) -> Fields:
    return {"model_stats": list(map(_statistics, server.statistics(call.model, call.version)))}


def index_entry(entry: IndexEntry) -> Fields:
    state = "READY" if entry.ready else "UNAVAILABLE"
    return {"name": entry.name, "version": entry.version, "state": state, "reason": entry.reason}


def _statistics(totals: ModelStatistics) -> Fields:
    return {
        "name": totals.name,
        "version": totals.version,
        "last_inference": round(totals.last_request_s * 1000),
        "inference_count": totals.rows,
        "execution_count": totals.runs,
        "inference_stats": _durations({**totals.stages, **_CACHE_STAGES}),
        "batch_stats": [
            {"batch_size": size, **_durations(stages)}
            for size, stages in totals.stages_by_batch_size.items()
        ],
    }


def _durations(stages: Mapping[str, Duration]) -> Fields:
    return {name: asdict(duration) for name, duration in stages.items()}
