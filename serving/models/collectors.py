"""The metrics that are read off the served models and the memory budget at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import Metric, UnknownMetricFamily

from daemonkit.metrics_server import family
from npu.memory_budget import MemoryBudget
from serving.errors import Outcome
from serving.models.registry import ModelRegistry
from serving.models.served import ServedModel
from serving.telemetry.statistics import COMPUTE_STAGES

_TRITON_REASONS = {
    Outcome.QUEUE_FULL: "REJECTED",
    Outcome.QUEUE_TIMEOUT: "REJECTED",
    Outcome.MEMORY_FULL: "REJECTED",
    Outcome.CANCELLED: "CANCELED",
    Outcome.DEVICE_ERROR: "BACKEND",
    Outcome.OUT_OF_MEMORY: "BACKEND",
}
_TRITON_NAMES = (
    *("request_success", "request_failure", "count", "exec_count", "pending_request_count"),
    *(f"{stage}_duration_us" for stage in ("request", "queue", *COMPUTE_STAGES)),
)


class StateCollector:
    def __init__(self, registry: ModelRegistry, is_ready: Callable[[], bool]) -> None:
        self._registry, self._is_ready = registry, is_ready

    def collect(self) -> Iterator[Metric]:
        models, is_ready = self._registry.served(), self._is_ready()
        series: dict[str, tuple[str, Callable[[ServedModel], float]]] = {
            "queued_requests": (
                "Inference requests that wait for a free NPC cluster.",
                lambda served: served.queued,
            ),
            "model_ready": (
                "1 while the model takes requests, otherwise 0.",
                lambda served: is_ready and served.can_run(),
            ),
            "fp16_overflows_total": (
                "Requests that overflowed FP16, and so were repeated in FP32 or refused.",
                lambda served: served.model.guard.overflows if served.model else 0,
            ),
            "int8_activations_total": (
                "Activations that a calibrated model quantised to INT8.",
                lambda served: served.model.guard.quantised if served.model else 0,
            ),
            "int8_clipped_total": (
                "Activations that were outside their calibrated INT8 range, and so were clipped.",
                lambda served: served.model.guard.clipped if served.model else 0,
            ),
            "compilations_total": (
                "Programs compiled for the model, while it was loaded or since.",
                lambda served: served.compilations.programs,
            ),
            "compile_host_seconds_total": (
                "Measured host time of compiling the model's programs.",
                lambda served: served.compilations.host_ns / 1e9,
            ),
            "compile_wait_host_seconds_total": (
                "Measured host time that requests waited for a program, summed over the requests.",
                lambda served: served.compilations.waited_ns / 1e9,
            ),
        }
        for name, (text, value_of) in series.items():
            values = {(each.name, each.version): value_of(each) for each in models}
            yield family(f"stc_serving_{name}", text, ("model", "version"), values)


class MemoryCollector:
    def __init__(
        self, memory: MemoryBudget, transfers: MemoryBudget, workers: MemoryBudget
    ) -> None:
        self._memory, self._transfers, self._workers = memory, transfers, workers

    def collect(self) -> Iterator[Metric]:
        text = "The host memory that can be reserved: the daemon's limit, less its overhead."
        yield family("stc_serving_memory_budget_bytes", text, (), {(): self._memory.limit_bytes})
        parts = {"transfers": self._transfers.used_bytes, "workers": self._workers.used_bytes}
        parts["models"] = max(self._memory.used_bytes - sum(parts.values()), 0)
        text = "Host memory that is reserved, by use: models, transfers or workers."
        values = {(use,): size_bytes for use, size_bytes in parts.items()}
        yield family("stc_serving_memory_reserved_bytes", text, ("use",), values)


class TritonCollector:
    """Triton's names, for existing dashboards. Untyped, since a counter would gain `_total`."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        # Prometheus's client learns the names at registration, before any model is loaded.
        text = "As in Triton. Durations are measured host time."
        families = {x: UnknownMetricFamily(f"nv_inference_{x}", text) for x in _TRITON_NAMES}

        def add(name: str, value: float, **labels: str) -> None:
            families[name].add_sample(families[name].name, labels, value)

        for model in self._registry.served():
            totals, labels = model.statistics, {"model": model.name, "version": model.version}
            add("request_success", totals.stages["success"].count, **labels)
            add("count", totals.rows, **labels)
            add("exec_count", totals.runs, **labels)
            add("pending_request_count", model.queued, **labels)
            add("request_duration_us", totals.stages["success"].ns // 1000, **labels)
            for stage in ("queue", *COMPUTE_STAGES):
                add(f"{stage}_duration_us", totals.stages[stage].ns // 1000, **labels)
            failures = Counter(dict.fromkeys([*_TRITON_REASONS.values(), "OTHER"], 0))
            for outcome, count in totals.failures.copy().items():
                failures[_TRITON_REASONS.get(outcome, "OTHER")] += count
            for reason, count in failures.items():
                add("request_failure", count, reason=reason, **labels)
        yield from families.values()
