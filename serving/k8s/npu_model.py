"""The NPUModel resource, and the ModelSpec that it declares."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from daemonkit.k8s import Json
from npu.errors import ModelError, quoted
from npu.sources.policy import SourcePolicy
from npu.text_files import decoded
from serving.core.config import Batching, ModelConfig
from serving.core.options import PER_MODEL_OPTIONS, ModelOptions, OptionError
from serving.repository.arguments import checked_source, resolve_builtin
from serving.repository.config import model_config, warnings
from serving.repository.config_file import ConfigFile
from serving.repository.reporting import written_fields
from serving.repository.spec import ModelSpec, Source
from serving.repository.tensors import lines_of

API_VERSION = "stream.com/v1alpha1"
# In a status. Every status goes to every daemon, so its size must not depend on their number.
MAX_FAILURES = 3
# Fields and parameters of a configuration that choose or verify a folder's files.
_OF_A_REPOSITORY = (
    "source",
    "sha256",
    "version_policy",
    "default_model_filename",
    "model_repository_agents",
)

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Batching(msgspec.Struct, rename="camel", frozen=True):
    max_batch_size: _Count | None = None
    max_delay_microseconds: _Count = 0
    preferred_batch_sizes: tuple[_Size, ...] = ()


class _Spec(msgspec.Struct, rename="camel"):
    """An NPUModel's `spec`, apart from the ModelOptions."""

    source: str = ""
    config: dict[str, Any] | None = None
    files: dict[str, str] = {}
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
        if spec.config is not None:
            return self._configured(spec, options, policy)
        batching = spec.batching
        config = ModelConfig(
            max_batch_size=batching.max_batch_size,
            batching=Batching(
                tuple(sorted(batching.preferred_batch_sizes)), batching.max_delay_microseconds / 1e6
            ),
            options=options,
            warmup_shapes=spec.warmup_shapes,
        )
        return ModelSpec(self.name, {1: _source(spec, options, policy)}, config)

    def _configured(self, spec: _Spec, options: ModelOptions, policy: SourcePolicy) -> ModelSpec:
        """`config` is a config.pbtxt in JSON's form, and `files` are the text files beside it."""
        if spec.batching != _Batching() or spec.warmup_shapes:
            raise ModelError("bad spec: with a config, give the batching and the warm-up in that")
        file = ConfigFile.from_json("spec.config", json.dumps(spec.config))
        for field in _OF_A_REPOSITORY:
            if field in file.fields.parameters or field in _set_in(file):
                raise ModelError(f"spec.config: {field} applies only in a model repository")

        def read_lines(name: str) -> tuple[str, ...]:
            if name not in spec.files:
                raise ModelError(f"spec.files has no {quoted(name)}")
            return lines_of(decoded(spec.files[name].encode(), name))

        def read_bytes(name: str, _size_bytes: int) -> bytes:
            raise ModelError(f"{quoted(name)} needs a model repository; give zero_data")

        config = model_config(file, self.name, read_lines, read_bytes)
        if config.steps and (spec.source or options != ModelOptions()):
            raise ModelError("bad spec: an ensemble has no source or options; its members do")
        is_bare = not spec.source and (config.steps or config.backend)
        options = options.with_defaults(config.options)
        return ModelSpec(
            self.name,
            {1: Source("") if is_bare else _source(spec, options, policy)},
            replace(config, options=options),
            warnings(file),
            written=written_fields(file),
        )


def _set_in(file: ConfigFile) -> list[str]:
    return [descriptor.name for descriptor, _ in file.fields.ListFields()]


def _source(spec: _Spec, options: ModelOptions, policy: SourcePolicy) -> Source:
    if not spec.source:
        raise ModelError("bad spec: it has no source")
    policy.check(spec.source)
    source = checked_source(resolve_builtin(spec.source), spec.sha256)
    if source.location != spec.source:  # A built-in model's file is exempt from the allow-list.
        return source
    return replace(source, policy=policy, needs_settings=options.task != "none")


def to_camel(option: str) -> str:
    """The field of an NPUModel that sets an option: 'keep_fp32' -> 'keepFp32'."""
    return option[0] + option.title().replace("_", "")[1:]


def models_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/npumodels"
