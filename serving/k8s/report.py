"""The NPUModelReport resource: what one daemon says of itself."""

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
    LEAVING = "Leaving"  # No longer meant for the node, and served until another has it.


class ModelState(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """`phase` is that of `generation`. `serving_generation` answers requests, unless it is 0."""

    uid: str
    generation: int
    phase: Phase
    serving_generation: int = 0
    message: str = ""


class Report(msgspec.Struct, frozen=True, rename="camel"):
    """`healthy` is whether it has a healthy cluster, and `ready` whether it wants traffic."""

    pod_uid: str
    node: str
    host: str
    grpc_port: int
    http_port: int
    healthy: bool
    ready: bool
    models: dict[str, ModelState]

    @classmethod
    def read(cls, manifest: Json) -> "Report":
        return msgspec.convert(manifest["report"], cls)

    def manifest(self, pod: str) -> Json:
        """It has a label for each model that other daemons may forward to it."""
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


def holding(model: str) -> str:
    """Selects the reports of the daemons that answer for a model."""
    return _MODEL_LABEL.format(model)


def keeping(model: str, generation: int) -> str:
    """Selects those of them that have seen this generation, and are still meant to have it."""
    return f"{holding(model)}={generation}"


def in_some_shard(selector: str) -> str:
    return f"{selector},{_SHARD_LABEL}={random.randrange(_SHARDS)}"
