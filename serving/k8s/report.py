"""The NPUModelReport resource: one daemon's health, address and models."""

import hashlib
import random
import zlib
from collections.abc import Iterable
from enum import StrEnum

import msgspec

from daemonkit.k8s import Json
from serving.k8s.npu_model import API_VERSION, NpuModel

# A list that has a limit always begins with the same daemons. Asking for one shard spreads that.
_SHARDS = 16
_SHARD_LABEL = "stream.com/shard"
_MODEL_LABEL = "models.stream.com/{}"
_OWN_MODEL_LABEL = "own-models.stream.com/{}"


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


class Report(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """`healthy` is whether it has a healthy NPC cluster, and `ready` whether it takes traffic.

    A new daemon that is `waiting_for` some models is not ready, but serves its others to peers.
    """

    pod_uid: str
    node: str
    host: str
    grpc_port: int
    http_port: int
    healthy: bool
    ready: bool
    models: dict[str, ModelState]
    waiting_for: tuple[str, ...] = ()

    @staticmethod
    def read(manifest: Json) -> "Report":
        return msgspec.convert(manifest["report"], Report)

    def serves(self, model: NpuModel) -> bool:
        """In any generation."""
        state = self.models.get(model.name)
        return state is not None and state.uid == model.uid and state.serving_generation > 0

    def manifest(self, pod: str, own_models: Iterable[str] = ()) -> Json:
        """It has a label for each model whose requests peers may forward to this daemon.

        `own_models` are those that it serves from its command line.
        """
        labels = {}
        if self.ready or (self.healthy and self.waiting_for):
            labels = dict.fromkeys(map(own_model_selector, own_models), "")
            for name, state in self.models.items():
                if state.serving_generation:
                    value = "leaving" if state.phase is Phase.LEAVING else str(state.generation)
                    labels[serving_selector(name)] = value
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


def own_model_selector(model: str) -> str:
    """Likewise for a model on their command lines, whose name need not suit a label's key."""
    return _OWN_MODEL_LABEL.format(hashlib.sha256(ascii(model).encode()).hexdigest()[:32])


def generation_selector(model: str, generation: int) -> str:
    """Selects only the daemons that have seen this generation, and whose nodes it selects."""
    return f"{serving_selector(model)}={generation}"


def in_some_shard(selector: str) -> str:
    return f"{selector},{_SHARD_LABEL}={random.randrange(_SHARDS)}"
