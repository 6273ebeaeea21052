"""The metrics of sequence batching."""

from enum import StrEnum, auto

from prometheus_client import CollectorRegistry, Counter, Gauge


class Ending(StrEnum):
    FINISHED = auto()
    RESTARTED = auto()
    IDLE = auto()
    FAULT = auto()
    UNLOADED = auto()


class SequenceMetrics:
    """Only a stateful model has these series."""

    def __init__(self, registry: CollectorRegistry) -> None:
        labels = ["model", "version"]
        self.active = Gauge(
            "stc_serving_stateful_sequences",
            "Sequences of a stateful model that have started and not ended.",
            labels,
            registry=registry,
        )
        self.state_bytes = Gauge(
            "stc_serving_sequence_state_bytes",
            "The implicit state of a stateful model's sequences, in DDR.",
            labels,
            registry=registry,
        )
        self.ends = Counter(
            "stc_serving_stateful_sequence_ends_total",
            "Sequences of a stateful model that have ended, by reason: "
            "finished, restarted, idle, fault or unloaded.",
            [*labels, "reason"],
            registry=registry,
        )
        self.families = (self.active, self.state_bytes, self.ends)


class SequenceSeries:
    """Those of one model. While it is reloaded, the old one and the new add to the same series."""

    def __init__(self, metrics: SequenceMetrics, model: str, version: str) -> None:
        self.active = metrics.active.labels(model, version)
        self.state_bytes = metrics.state_bytes.labels(model, version)
        self.ends = {each: metrics.ends.labels(model, version, each) for each in Ending}
