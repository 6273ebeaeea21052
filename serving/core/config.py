"""A model's configuration, whether it comes from config.pbtxt, an NPUModel or the command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from npu.isa.tile import Shape
from serving.core.options import ModelOptions

MAX_ENSEMBLE_STEPS = 256  # With those of the ensembles inside it.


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
    optional: bool = False  # A request may leave it out, and the graph's initializer stands in.


@dataclass(frozen=True)
class Batching:
    """The settings of dynamic batching."""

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
class BuiltInBackend:
    """Neither the name nor the parameters are checked until the model is loaded."""

    name: str
    parameters: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EnsembleStep:
    """Both maps go from the names of the member's tensors to those of the ensemble's."""

    model: str
    version: str  # Empty for the newest.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Control(StrEnum):
    START = "START"
    READY = "READY"
    END = "END"
    CORRID = "CORRID"


@dataclass(frozen=True)
class ControlInput:
    name: str
    kind: Control
    datatype: str
    false_true: tuple[float, ...] = ()


@dataclass(frozen=True)
class StateConfig:
    """Neither shape has the batch axis. With no `initial_data`, a state starts as zeros."""

    input_name: str
    output_name: str
    datatype: str
    dims: Shape
    initial_dims: Shape
    initial_data: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class SequenceBatching:
    idle_timeout_s: float
    max_sequences: int
    controls: tuple[ControlInput, ...] = ()
    states: tuple[StateConfig, ...] = ()


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are those of a model with no configuration: all is inferred from its graph."""

    max_batch_size: int | None = None  # 0 means that the tensors have no batch axis.
    # It was inferred and then reported, so it bounds dynamic batches but not a single request.
    max_batch_size_is_inferred: bool = False
    is_decoupled: bool = False  # It names the backend of language models.
    backend: BuiltInBackend | None = None  # It runs in place of a graph.
    steps: tuple[EnsembleStep, ...] = ()  # Of an ensemble, each after those that feed it.
    sequences: SequenceBatching | None = None
    inputs: tuple[TensorConfig, ...] = ()
    outputs: tuple[TensorConfig, ...] = ()
    batching: Batching | None = Batching()
    queue: QueuePolicy = QueuePolicy()
    options: ModelOptions = field(default_factory=ModelOptions)
    # Input shapes to compile for at load time, as callers send them, batch axis included.
    warmup_shapes: tuple[Mapping[str, Shape], ...] = ()

    @property
    def members(self) -> tuple[str, ...]:
        """The models that an ensemble's steps name."""
        return tuple(dict.fromkeys(step.model for step in self.steps))
