"""The metrics of the pool that decodes callers' files."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from serving.errors import Outcome

_KINDS = ("audio", "image")
# From a thumbnail to an hour of audio.
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class DecodingMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.files = Counter(
            "stc_serving_decoded_files_total",
            "Files that were sent to be decoded, by kind (audio or image) and outcome.",
            ["kind", "outcome"],
            registry=registry,
        )
        self.seconds = Histogram(
            "stc_serving_decoding_host_seconds",
            "Measured host time for which a file held a decoding process.",
            ["kind"],
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self.queued = Gauge(
            "stc_serving_decoding_queued_files",
            "Files that wait for a decoding process.",
            ["kind"],
            registry=registry,
        )
        for kind in _KINDS:
            self.seconds.labels(kind)
            self.queued.labels(kind)
            for outcome in Outcome:
                self.files.labels(kind, outcome)
