"""The daemon's Prometheus metrics. Labels name only known models, never what a caller wrote."""

import collections
from collections.abc import Callable
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from serving.errors import Outcome
from serving.telemetry.decoding import DecodingMetrics
from serving.telemetry.generation import GaugeCollector, GenerationCollector, GenerationStatistics
from serving.telemetry.sequences import SequenceMetrics

# From a small model's request to one that waits for the compiler.
_BUCKETS_S = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60),
)


def process_registry() -> CollectorRegistry:
    """A registry for a command to serve, with the `process_*` metrics."""
    # A `_created` series for every counter and histogram would only fill Prometheus.
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry(auto_describe=True)  # Or `?name[]=` would miss most collectors.
    ProcessCollector(registry=registry)
    return registry


class Metrics:
    """With `as_vllm`, language models have vLLM's names too, and there is a `picker_page`."""

    def __init__(self, registry: CollectorRegistry, as_vllm: bool = False) -> None:
        self._generations: dict[tuple[str, str], GenerationStatistics] = {}
        registry.register(GenerationCollector(self._generations.copy))
        self.picker_page: Callable[[], bytes] | None = None
        if as_vllm:
            registry.register(vllm := GenerationCollector(self._generations.copy, as_vllm=True))
            self.picker_page = partial(generate_latest, GaugeCollector(vllm))
        self.requests = Counter(
            "stc_serving_requests_total",
            "Inference requests that have ended, by outcome.",
            ["model", "version", "outcome"],
            registry=registry,
        )
        self.forwards = Counter(
            "stc_serving_forwarded_requests_total",
            "Inference requests that were meant for another daemon, by outcome.",
            ["model", "outcome"],
            registry=registry,
        )
        self.host_seconds = Histogram(
            "stc_serving_request_host_seconds",
            "Measured host time of an inference request, by stage.",
            ["model", "version", "stage"],
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self.batch_rows = Histogram(
            "stc_serving_batch_rows",
            "Rows in one run of the model, after requests have been joined.",
            ["model", "version"],
            buckets=(1, 2, 4, 8, 16, 32, 64, 128),
            registry=registry,
        )
        self.decoding = DecodingMetrics(registry)
        self.sequences = SequenceMetrics(registry)
        self.encoded_tokens = Counter(
            "stc_serving_encoded_tokens_total",
            "Tokens that a text task has run through its model. No text is padded.",
            ["model", "version"],
            registry=registry,
        )
        self.task_inputs = Counter(
            "stc_serving_task_inputs_total",
            "Texts, pairs of texts, images or clips that a model's task has answered.",
            ["model", "version", "task"],
            registry=registry,
        )
        self.audio_seconds = Counter(
            "stc_serving_audio_seconds_total",
            "Seconds of audio that a model has transcribed or prepared.",
            ["model", "version"],
            registry=registry,
        )
        self.loads = Counter(
            "stc_serving_model_loads_total",
            "Attempts to load or reload a model, by result: ok or failed.",
            ["result"],
            registry=registry,
        )
        for result in ("ok", "failed"):
            self.loads.labels(result)
        self.forwards.labels("", Outcome.OK)  # So that a sum is 0, not absent, before the first.
        # Requests that are refused before they reach a model.
        self.refusals = {outcome: self.requests.labels("", "", outcome) for outcome in Outcome}
        # While a model is reloaded, the old one and the new share their series.
        self._users: collections.Counter[tuple[str, str]] = collections.Counter()

    def add_model(self, model: str, version: str) -> "ModelMetrics":
        self._users[model, version] += 1
        return ModelMetrics(self, model, version)

    def generation(self, model: str, version: str, context_length: int) -> GenerationStatistics:
        """Of a language model that has been added."""
        return self._generations.setdefault((model, version), GenerationStatistics(context_length))

    def remove_model(self, model: str, version: str) -> None:
        self._users -= collections.Counter([(model, version)])
        if (model, version) not in self._users:
            self._generations.pop((model, version), None)
            for family in (
                self.requests,
                self.host_seconds,
                self.batch_rows,
                self.encoded_tokens,
                self.task_inputs,
                self.audio_seconds,
                *self.sequences.families,
            ):
                family.remove_by_labels({"model": model, "version": version})


class ModelMetrics:
    """The series of one model. All start at zero, since `rate()` misses a series' first event."""

    def __init__(self, metrics: Metrics, model: str, version: str) -> None:
        self.requests = {each: metrics.requests.labels(model, version, each) for each in Outcome}
        self.queue_seconds = metrics.host_seconds.labels(model, version, "queue")
        self.compute_seconds = metrics.host_seconds.labels(model, version, "compute")
        self.total_seconds = metrics.host_seconds.labels(model, version, "total")
        self.batch_rows = metrics.batch_rows.labels(model, version)
        metrics.encoded_tokens.labels(model, version)
