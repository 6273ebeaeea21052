"""The daemon's Prometheus metrics. Labels name only served models, never what a caller wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from serving.errors import Outcome

# From a small model's request to one that waits for the compiler.
_BUCKETS_S = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60),
)


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.requests = Counter(
            "stc_serving_requests_total",
            "Inference requests that have ended, by outcome.",
            ["model", "version", "outcome"],
            registry=registry,
        )
        self.host_seconds = Histogram(
            "stc_serving_request_host_seconds",
            "Measured host time of an inference request, by stage.",
            ["model", "version", "stage"],
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self.queued_requests = Gauge(
            "stc_serving_queued_requests",
            "Inference requests that wait for a free NPC cluster.",
            ["model", "version"],
            registry=registry,
        )
        self.model_ready = Gauge(
            "stc_serving_model_ready",
            "1 while the model takes requests, otherwise 0.",
            ["model", "version"],
            registry=registry,
        )
        self.unknown_model = self.requests.labels("", "", Outcome.UNKNOWN_MODEL)


class ModelMetrics:
    """The series of one model. All start at zero, since `rate()` misses a series' first event."""

    def __init__(self, metrics: Metrics, model: str, version: str) -> None:
        self.requests: dict[Outcome, Counter] = {
            outcome: metrics.requests.labels(model, version, outcome)
            for outcome in Outcome
            if outcome is not Outcome.UNKNOWN_MODEL
        }
        self.queue_seconds = metrics.host_seconds.labels(model, version, "queue")
        self.compute_seconds = metrics.host_seconds.labels(model, version, "compute")
        self.total_seconds = metrics.host_seconds.labels(model, version, "total")
        self.queued_requests = metrics.queued_requests.labels(model, version)
        self.ready = metrics.model_ready.labels(model, version)
