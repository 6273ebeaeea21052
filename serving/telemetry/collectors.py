"""The metrics that are read off the served models at each scrape."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    UnknownMetricFamily,
)

from serving.core.data_plane import Core
from serving.errors import Outcome
from serving.telemetry.statistics import COMPUTE_STAGES

_LABELS = ["model", "version"]
_TRITON_REASONS = {
    Outcome.QUEUE_FULL: "REJECTED",
    Outcome.QUEUE_TIMEOUT: "REJECTED",
    Outcome.CANCELLED: "CANCELED",
    Outcome.DEVICE_ERROR: "BACKEND",
    Outcome.OUT_OF_MEMORY: "BACKEND",
}
_TRITON_NAMES = (
    *("request_success", "request_failure", "count", "exec_count", "pending_request_count"),
    *(f"{stage}_duration_us" for stage in ("request", "queue", *COMPUTE_STAGES)),
)


class StateCollector:
    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        queued = GaugeMetricFamily(
            "stc_serving_queued_requests",
            "Inference requests that wait for a free NPC cluster.",
            labels=_LABELS,
        )
        ready = GaugeMetricFamily(
            "stc_serving_model_ready",
            "1 while the model takes requests, otherwise 0.",
            labels=_LABELS,
        )
        overflows = CounterMetricFamily(
            "stc_serving_fp16_overflows_total",
            "Requests that overflowed FP16, and so were repeated in FP32 or refused.",
            labels=_LABELS,
        )
        quantised = CounterMetricFamily(
            "stc_serving_int8_activations_total",
            "Activations that a calibrated model quantised to INT8.",
            labels=_LABELS,
        )
        clipped = CounterMetricFamily(
            "stc_serving_int8_clipped_total",
            "Activations that were outside their calibrated INT8 range, and so were clipped.",
            labels=_LABELS,
        )
        is_ready = self._core.ready
        for model in self._core.served():
            guard = model.model.guard
            queued.add_metric([model.name, model.version], len(model.queue))
            ready.add_metric([model.name, model.version], is_ready and model.model.can_run())
            overflows.add_metric([model.name, model.version], guard.overflows)
            quantised.add_metric([model.name, model.version], guard.quantised)
            clipped.add_metric([model.name, model.version], guard.clipped)
        yield from (queued, ready, overflows, quantised, clipped)
        yield from self._compilations()

    def _compilations(self) -> Iterator[Metric]:
        programs = CounterMetricFamily(
            "stc_serving_compilations_total",
            "Programs compiled for the model, while it was loaded or since.",
            labels=_LABELS,
        )
        spent = CounterMetricFamily(
            "stc_serving_compile_host_seconds_total",
            "Measured host time of compiling the model's programs.",
            labels=_LABELS,
        )
        waited = CounterMetricFamily(
            "stc_serving_compile_wait_host_seconds_total",
            "Measured host time that requests waited for a program, summed over the requests.",
            labels=_LABELS,
        )
        for model in self._core.served():
            labels, counts = [model.name, model.version], model.compilations
            programs.add_metric(labels, counts.programs)
            spent.add_metric(labels, counts.host_ns / 1e9)
            waited.add_metric(labels, counts.waited_ns / 1e9)
        yield from (programs, spent, waited)


class TritonCollector:
    """Triton's names, for existing dashboards. Untyped, since a counter would gain `_total`."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        # All of them even before there is a model, which is when the registry learns their names.
        text = "As in Triton. Durations are measured host time."
        families = {x: UnknownMetricFamily(f"nv_inference_{x}", text) for x in _TRITON_NAMES}

        def add(name: str, value: float, **labels: str) -> None:
            families[name].add_sample(families[name].name, labels, value)

        for model in self._core.served():
            totals, labels = model.statistics, {"model": model.name, "version": model.version}
            add("request_success", totals.stages["success"].count, **labels)
            add("count", totals.rows, **labels)
            add("exec_count", totals.executions, **labels)
            add("pending_request_count", len(model.queue), **labels)
            add("request_duration_us", totals.stages["success"].ns // 1000, **labels)
            for stage in ("queue", *COMPUTE_STAGES):
                add(f"{stage}_duration_us", totals.stages[stage].ns // 1000, **labels)
            failures = Counter(dict.fromkeys([*_TRITON_REASONS.values(), "OTHER"], 0))
            for outcome, count in totals.failures.copy().items():
                failures[_TRITON_REASONS.get(outcome, "OTHER")] += count
            for reason, count in failures.items():
                add("request_failure", count, reason=reason, **labels)
        yield from families.values()
