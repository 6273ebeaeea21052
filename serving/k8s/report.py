"""The NPUModelReport resource: one daemon's health, address and models."""

import random
import zlib
from enum import StrEnum

import msgspec

from daemonkit.k8s import Json
from serving.k8s.npu_model import API_VERSION

# A list that has a limit always begins with the same daemons. Asking for one shard spreads that.
_SHARDS = 16
_SHARD_LABEL = "stream.com/shard"
_MODEL_LABEL = "models.stream.com/{}"


class Phase(StrEnum):
    LOADING = "Loading"
    READY = "Ready"
    FAILED = "Failed"
    LEAVING = "Leaving"  # It no longer selects this node, and is served until a peer has it.


class ModelState(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """`phase` is that of `generation`. `serving_generation` answers requests, unless it is 0."""

    uid: str
    generation: int
    phase: Phase
    serving_generation: int = 0
    message: str = ""


class Report(msgspec.Struct, rename="camel", frozen=True):
    """`healthy` is whether it has a healthy NPC cluster, and `ready` whether it takes traffic."""

    pod_uid: str
    node: str
    host: str
    grpc_port: int
    http_port: int
    healthy: bool
    ready: bool
    models: dict[str, ModelState]

    @staticmethod
    def read(manifest: Json) -> "Report":
        return msgspec.convert(manifest["report"], Report)

    def manifest(self, pod: str) -> Json:
        """It has a label for each model whose requests peers may forward to this daemon."""
        labels = {
            _MODEL_LABEL.format(name): "leaving"
            if state.phase is Phase.LEAVING
            else str(state.generation)
            for name, state in self.models.items()
            if self.ready and state.serving_generation
        }
        labels[_SHARD_LABEL] = str(zlib.crc32(pod.encode()) % _SHARDS)
        owner = {"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": self.pod_uid}
        return {
            "apiVersion": API_VERSION,
            "kind": "NPUModelReport",
            "metadata": {"name": pod, "labels": labels, "ownerReferences": [owner]},
            "report": msgspec.to_builtins(self),
        }


def reports_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/npumodelreports"


def serving_selector(model: str) -> str:
    """A label selector for the reports of the daemons that serve a model."""
    return _MODEL_LABEL.format(model)


def generation_selector(model: str, generation: int) -> str:
    """Selects only the daemons that have seen this generation, and whose nodes it selects."""
    return f"{serving_selector(model)}={generation}"


def in_some_shard(selector: str) -> str:
    return f"{selector},{_SHARD_LABEL}={random.randrange(_SHARDS)}"
