"""One model version's running totals."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from serving.errors import Outcome

COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")


class RunTiming(NamedTuple):
    """One run of a model, and the host time of forming the batch, computing and unbatching."""

    rows: int
    input_ns: int
    infer_ns: int
    output_ns: int

    @property
    def total_ns(self) -> int:
        return self.input_ns + self.infer_ns + self.output_ns


@dataclass(slots=True)
class Duration:
    """How many times a stage was passed, and its total host time."""

    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


class Statistics:
    """`stages` are counted per request, and `by_batch_size` per run.

    Update and read it on the event loop, so that the three compute counts are always equal.
    """

    def __init__(self) -> None:
        self.stages = {name: Duration() for name in ("success", "fail", "queue", *COMPUTE_STAGES)}
        self.failures: Counter[Outcome] = Counter()
        self.rows = self.runs = 0
        self.last_request_s = 0.0  # Unix time.
        self.by_batch_size: defaultdict[int, dict[str, Duration]] = defaultdict(
            lambda: {name: Duration() for name in COMPUTE_STAGES}
        )

    def count_run(self, run: RunTiming) -> None:
        self.runs += 1
        self.rows += run.rows
        _add_compute(self.by_batch_size[run.rows], run)

    def count_result(self, queue_ns: int, run: RunTiming) -> None:
        self.stages["queue"].add(queue_ns)
        _add_compute(self.stages, run)

    def count_request(self, outcome: Outcome, total_ns: int) -> None:
        self.last_request_s = time.time()
        self.stages["success" if outcome is Outcome.OK else "fail"].add(total_ns)
        if outcome is not Outcome.OK:
            self.failures[outcome] += 1


def _add_compute(stages: dict[str, Duration], run: RunTiming) -> None:
    stages["compute_input"].add(run.input_ns)
    stages["compute_infer"].add(run.infer_ns)
    stages["compute_output"].add(run.output_ns)
