"""What the daemon tells callers about itself and its models."""

from collections.abc import Mapping
from dataclasses import dataclass

from npu.isa.tile import Shape
from serving.core.config import Batching


@dataclass(frozen=True)
class ServerMetadata:
    name: str
    version: str
    has_model_control: bool


@dataclass(frozen=True)
class TensorMetadata:
    name: str
    datatype: str
    shape: Shape  # With the batch axis, if there is one. -1 is any length.


@dataclass(frozen=True)
class ModelMetadata:
    name: str
    versions: tuple[str, ...]
    inputs: tuple[TensorMetadata, ...]
    outputs: tuple[TensorMetadata, ...]
    max_batch_size: int
    batching: Batching | None  # None unless requests really are batched.


@dataclass(frozen=True)
class IndexEntry:
    """A version that is served, or a model of the repository that has none."""

    name: str
    version: str
    ready: bool
    reason: str


@dataclass(frozen=True)
class Duration:
    """How many times a stage was passed, and its total host time."""

    count: int = 0
    ns: int = 0


@dataclass(frozen=True)
class ModelStatistics:
    """One version's totals since it was loaded. `stages` are per request, the others per run."""

    name: str
    version: str
    last_request_s: float  # Unix time, or 0 before the first.
    rows: int
    runs: int
    stages: Mapping[str, Duration]
    stages_by_batch_size: Mapping[int, Mapping[str, Duration]]
