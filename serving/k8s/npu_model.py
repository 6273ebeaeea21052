"""The NPUModel resource, and what it asks of the catalog."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from daemonkit.k8s import Json
from npu.errors import ModelError
from npu.sources.access import Access
from serving.repository.arguments import checked_source, located
from serving.repository.spec import Batching, ModelConfig, ModelSpec

API_VERSION = "stream.com/v1alpha1"

_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Batching(msgspec.Struct, rename="camel"):
    max_batch_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_delay_microseconds: Annotated[int, msgspec.Meta(ge=0)] = 0
    preferred_batch_sizes: tuple[_Size, ...] = ()


class _Spec(msgspec.Struct, rename="camel"):
    source: str
    sha256: str | None = None
    precision: str | None = None
    keep_fp32: tuple[str, ...] = ()
    strict_fp16: bool | None = None
    clusters: _Size = 1
    batching: _Batching = msgspec.field(default_factory=_Batching)
    warmup_shapes: tuple[dict[str, tuple[_Size, ...]], ...] = ()


@dataclass(frozen=True)
class NpuModel:
    """`unplaced` is the controller's word that no node matches: all a daemon reads of a status."""

    name: str
    uid: str
    generation: int
    spec: Json
    node_selector: Mapping[str, str]
    unplaced: bool

    @classmethod
    def read(cls, manifest: Json) -> "NpuModel":
        metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
        generation = metadata["generation"]
        unplaced = (status.get("observedGeneration"), status.get("desiredNodes")) == (generation, 0)
        selector = dict(spec.get("nodeSelector", {}))
        return cls(metadata["name"], metadata["uid"], generation, spec, selector, unplaced)

    def is_meant_for(self, node_labels: Mapping[str, str]) -> bool:
        return self.node_selector.items() <= node_labels.items()

    def model_spec(self, access: Access) -> ModelSpec:
        """Raises ModelError if the spec is malformed, or its source is not allowed."""
        try:
            spec = msgspec.convert(self.spec, _Spec)
        except msgspec.ValidationError as error:
            raise ModelError(f"bad spec: {error}") from error
        access.check(spec.source)
        source = checked_source(located(spec.source), spec.sha256)
        if source.location == spec.source:  # A built-in model's file needs no leave of its own.
            source = replace(source, access=access)
        batching = spec.batching
        config = ModelConfig(
            max_batch_size=batching.max_batch_size,
            batching=Batching(
                tuple(sorted(batching.preferred_batch_sizes)), batching.max_delay_microseconds / 1e6
            ),
            precision=spec.precision,
            keep_fp32=spec.keep_fp32,
            strict_fp16=spec.strict_fp16,
            clusters=spec.clusters,
            warmup_shapes=spec.warmup_shapes,
        )
        return ModelSpec(self.name, {1: source}, config)


def models_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/npumodels"
