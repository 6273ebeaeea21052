"""Counts what one version of a model does, both in its statistics and in its Prometheus series."""

from serving.errors import Outcome
from serving.telemetry.metrics import Metrics
from serving.telemetry.statistics import RunTiming, Statistics


class ModelCounters:
    def __init__(self, metrics: Metrics, name: str, version: str) -> None:
        self.statistics, self._series = Statistics(), metrics.add_model(name, version)

    def count_request(self, outcome: Outcome, total_ns: int) -> None:
        self.statistics.count_request(outcome, total_ns)
        self._series.requests[outcome].inc()
        # Only answers are timed: refusals are instant, and would make an overload look fast.
        if outcome is Outcome.OK:
            self._series.total_seconds.observe(total_ns / 1e9)

    def count_result(self, queue_ns: int, run: RunTiming) -> None:
        self.statistics.count_result(queue_ns, run)
        self._series.queue_seconds.observe(queue_ns / 1e9)
        self._series.compute_seconds.observe(run.total_ns / 1e9)

    def count_run(self, run: RunTiming) -> None:
        self.statistics.count_run(run)
        self.count_batch(run.rows)

    def count_batch(self, rows: int) -> None:
        self._series.batch_rows.observe(rows)

    def count_generation(self, queue_ns: int, run: RunTiming) -> None:
        """As in Triton's vLLM backend, the statistics take each answer for a run of one row."""
        self.statistics.count_run(run)
        self.count_result(queue_ns, run)
