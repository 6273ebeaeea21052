"""The demo's client: sends each held-out digit to a daemon, and scores and times the answers."""

import statistics
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from serving.api.kserve.grpc.client import Client
from serving.digits import HELD_OUT_PATH, MODEL_PATH


@dataclass(frozen=True)
class Trial:
    correct: int
    latencies_s: tuple[float, ...]

    def __str__(self) -> str:
        total = len(self.latencies_s)
        median_ms = 1000 * statistics.median(self.latencies_s)
        p99_ms = 1000 * statistics.quantiles(self.latencies_s, n=100)[-1]
        return (
            f"Accuracy  {self.correct / total:.1%} ({self.correct} of {total} held-out digits)\n"
            f"Latency   {median_ms:.2f} ms median, {p99_ms:.2f} ms p99 (host time, round trip)"
        )


def classify_held_out(server: str) -> Trial:
    """One request for each digit, one after the other."""
    with np.load(HELD_OUT_PATH) as held_out:
        images, labels = held_out["images"], held_out["labels"]
    correct = 0
    latencies_s = []
    with closing(Client(server)) as client:
        for image, label in zip(images, labels, strict=True):
            started = time.perf_counter()
            outputs = client.infer(MODEL_PATH.stem, {"image": image[np.newaxis]})
            latencies_s.append(time.perf_counter() - started)
            correct += int(outputs["logits"].argmax() == label)
    return Trial(correct, tuple(latencies_s))
