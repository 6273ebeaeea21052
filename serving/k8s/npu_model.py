"""The NPUModel resource, and the ModelSpec that it declares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from daemonkit.k8s import Json
from npu.errors import ModelError
from npu.sources.policy import SourcePolicy
from serving.core.config import Batching, ModelConfig
from serving.core.options import PER_MODEL_OPTIONS, ModelOptions, OptionError
from serving.repository.arguments import checked_source, resolve_builtin
from serving.repository.spec import ModelSpec

API_VERSION = "stream.com/v1alpha1"
# In a status. Every status goes to every daemon, so its size must not depend on their number.
MAX_FAILURES = 3

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Batching(msgspec.Struct, rename="camel", frozen=True):
    max_batch_size: _Count | None = None
    max_delay_microseconds: _Count = 0
    preferred_batch_sizes: tuple[_Size, ...] = ()


class _Spec(msgspec.Struct, rename="camel"):
    """An NPUModel's `spec`, apart from the ModelOptions."""

    source: str
    sha256: str | None = None
    batching: _Batching = _Batching()
    warmup_shapes: tuple[dict[str, tuple[_Size, ...]], ...] = ()


@dataclass(frozen=True)
class NpuModel:
    """The last three are all that a daemon reads of the status.

    `unplaced` is that no node matches, `was_served` that some daemon has served some generation,
    and `has_failed` that the current one has failed to load wherever it is wanted.
    """

    name: str
    uid: str
    generation: int
    spec: Json
    node_selector: Mapping[str, str]
    unplaced: bool
    was_served: bool = False
    has_failed: bool = False

    @classmethod
    def read(cls, manifest: Json) -> "NpuModel":
        metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
        generation = metadata["generation"]
        current = status if status.get("observedGeneration") == generation else {}
        # The status lists a few nodes, those that have failed first.
        failed = sum(each.get("reason") == "LoadFailed" for each in current.get("failures", ()))
        return cls(
            metadata["name"],
            metadata["uid"],
            generation,
            spec,
            dict(spec.get("nodeSelector", {})),
            unplaced=current.get("desiredNodes") == 0,
            was_served=bool(status.get("firstServedTime") or status.get("readyNodes")),
            has_failed=failed > 0 and failed >= min(current.get("desiredNodes", 0), MAX_FAILURES),
        )

    def is_meant_for(self, node_labels: Mapping[str, str]) -> bool:
        return self.node_selector.items() <= node_labels.items()

    def model_spec(self, policy: SourcePolicy) -> ModelSpec:
        """Raises ModelError if the spec is malformed, or its source is not allowed."""
        try:
            spec = msgspec.convert(self.spec, _Spec)
            options = ModelOptions.parse({x: self.spec.get(to_camel(x)) for x in PER_MODEL_OPTIONS})
        except msgspec.ValidationError as error:
            raise ModelError(f"bad spec: {error}") from None
        except OptionError as error:
            raise ModelError(f"bad spec: $.{to_camel(error.option)}: {error.problem}") from None
        policy.check(spec.source)
        source = checked_source(resolve_builtin(spec.source), spec.sha256)
        if source.location == spec.source:  # A built-in model's file is exempt from the allow-list.
            source = replace(source, policy=policy)
        batching = spec.batching
        config = ModelConfig(
            max_batch_size=batching.max_batch_size,
            batching=Batching(
                tuple(sorted(batching.preferred_batch_sizes)), batching.max_delay_microseconds / 1e6
            ),
            options=options,
            warmup_shapes=spec.warmup_shapes,
        )
        return ModelSpec(self.name, {1: source}, config)


def to_camel(option: str) -> str:
    """The field of an NPUModel that sets an option: 'keep_fp32' -> 'keepFp32'."""
    return option[0] + option.title().replace("_", "")[1:]


def models_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/npumodels"
