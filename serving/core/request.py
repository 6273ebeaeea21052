"""An inference request, as every adapter hands it to a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from npu.errors import quoted
from serving.core.tensors import Tensors

# Its owner, by token and perhaps connection, and its id. So no caller can name another's sequence.
SequenceKey = tuple[bytes, int | str]


@dataclass(eq=False)
class SequenceRequest:
    """A request's place in a sequence, and the transaction in which it changes that one's state.

    Each stateful model that it reaches adds to `on_settle`, and applies or drops its new state when
    that is called. So the state moves in all of them or in none.
    """

    id: int | str
    start: bool = False
    end: bool = False
    owner: bytes = b""
    on_settle: list[Callable[[bool], None]] = field(default_factory=list)

    @property
    def key(self) -> SequenceKey:
        return self.owner, self.id

    def __str__(self) -> str:
        return f"sequence {quoted(self.id) if isinstance(self.id, str) else self.id}"

    def settle(self, is_answered: bool) -> None:
        while self.on_settle:
            self.on_settle.pop()(is_answered)


@dataclass(frozen=True)
class InferRequest:
    """`outputs` maps each wanted output to its count of classes, or 0 for the tensor itself.

    No outputs means all of them. A priority or timeout of 0 means the model's default.
    """

    inputs: Tensors
    outputs: Mapping[str, int] = field(default_factory=dict)
    priority: int = 0
    timeout_s: float = 0.0
    sequence: SequenceRequest | None = None
