"""What the daemon is asked to serve, whoever asks. With an equal spec, nothing is reloaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from npu.isa.tile import Shape
from npu.sources.access import UNRESTRICTED, Access
from serving.repository.settling import Snapshot


@dataclass(frozen=True)
class Source:
    """A file, or an hf://, https:// or s3:// address.

    A repository's files have a `stamp`, which changes when they do.
    """

    location: str
    sha256: str | None = None
    stamp: str = ""
    access: Access = UNRESTRICTED


@dataclass(frozen=True)
class TensorConfig:
    """Neither shape has the batch axis, and -1 is any length.

    Callers see `dims`. The model sees `reshape` instead, if there is one, which has as many free
    lengths and the same product of the others.
    """

    name: str
    datatype: str  # As the protocol spells it, such as FP32.
    dims: Shape
    reshape: Shape | None = None
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batching:
    preferred_sizes: tuple[int, ...] = ()
    max_delay_s: float = 0.0


@dataclass(frozen=True)
class QueuePolicy:
    max_requests: int | None = None
    timeout_s: float | None = None
    callers_set_timeout: bool = True
    priority_levels: int | None = None  # 1 is the highest priority.
    default_priority: int | None = None


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are those of a model with no configuration: all is inferred from its graph."""

    max_batch_size: int | None = None  # 0 means that the tensors have no batch axis.
    inputs: tuple[TensorConfig, ...] = ()
    outputs: tuple[TensorConfig, ...] = ()
    batching: Batching | None = Batching()
    queue: QueuePolicy = QueuePolicy()
    precision: str | None = None
    keep_fp32: tuple[str, ...] = ()
    strict_fp16: bool | None = None
    clusters: int = 1  # How many a run takes.
    # Input shapes to be ready for, as callers send them, batch axis included.
    warmup_shapes: tuple[Mapping[str, Shape], ...] = ()


@dataclass(frozen=True)
class ModelSpec:
    """`versions` has only those to be served. `warnings` are for the log, once for each load.

    `snapshot` has the settled files that it was read from. They must stay so while it loads.
    """

    name: str
    versions: Mapping[int, Source]
    config: ModelConfig = ModelConfig()
    warnings: tuple[str, ...] = field(default=(), compare=False)
    snapshot: Snapshot = field(default=Snapshot(), compare=False)
