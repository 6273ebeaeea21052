"""One model version's totals, in the terms of Triton's statistics."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from serving.engines.batch import Answer, Execution
from serving.errors import Outcome

COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")
# No response is cached, but perf_analyzer reads those two without looking.
_STAGES = ("success", "fail", "queue", *COMPUTE_STAGES, "cache_hit", "cache_miss")


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


class Statistics:
    """Updated and read on the event loop, so that the three compute counts are always equal."""

    def __init__(self) -> None:
        self.stages = {name: Duration() for name in _STAGES}
        self.failures: Counter[Outcome] = Counter()
        self.rows = self.executions = 0
        self._last_inference_s = 0.0
        self._by_size: defaultdict[int, dict[str, Duration]] = defaultdict(
            lambda: {name: Duration() for name in COMPUTE_STAGES}
        )

    def count_execution(self, execution: Execution) -> None:
        self.executions += 1
        self.rows += execution.rows
        _add_compute(self._by_size[execution.rows], execution)

    def count_answer(self, answer: Answer) -> None:
        self.stages["queue"].add(answer.queue_ns)
        _add_compute(self.stages, answer.execution)

    def count_request(self, outcome: Outcome, total_ns: int) -> None:
        self._last_inference_s = time.time()
        self.stages["success" if outcome is Outcome.OK else "fail"].add(total_ns)
        if outcome is not Outcome.OK:
            self.failures[outcome] += 1

    def report(self) -> dict[str, Any]:
        return {
            "last_inference": round(self._last_inference_s * 1000),
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": _plain(self.stages.items()),
            "batch_stats": [
                {"batch_size": size, **_plain(stages.items())}
                for size, stages in sorted(self._by_size.items())
            ],
        }


def _add_compute(stages: dict[str, Duration], execution: Execution) -> None:
    times_ns = (execution.input_ns, execution.infer_ns, execution.output_ns)
    for name, ns in zip(COMPUTE_STAGES, times_ns, strict=True):
        stages[name].add(ns)


def _plain(stages: Iterable[tuple[str, Duration]]) -> dict[str, dict[str, int]]:
    return {name: asdict(duration) for name, duration in stages}
