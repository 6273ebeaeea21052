"""The metrics of language models, under our names and under vLLM's.

A token only adds to plain numbers on the event loop. They become series when they are scraped.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from daemonkit.metrics_server import family
from npu.compiler.decoding.step import BLOCK_TOKENS
from npu.generation.requests import FinishReason

# vLLM's, so that one query can sum the buckets of both kinds of server.
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_INTER_TOKEN_S = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_SEQUENCE_S = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
# Under our names only: a small model is quicker than vLLM's lowest bucket.
_FINER_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1)


class Occupancy(NamedTuple):
    """Sequences, and blocks of the KV cache. A block that only holds a cached prefix is free."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    blocks: int = 0

    @property
    def cache_usage(self) -> float:
        return self.used_blocks / self.blocks if self.blocks else 1


class Distribution:
    """A histogram with the upper `bounds`, and with those of `finer` that lie below them."""

    def __init__(self, bounds: Sequence[float], finer: Sequence[float] = ()) -> None:
        below = [each for each in finer if each < bounds[0]]
        self._bounds, self._finer_count = (*below, *bounds), len(below)
        self._counts = [0] * (len(self._bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def buckets(self, with_finer: bool) -> Sequence[tuple[str, float]]:
        names = (*map(floatToGoString, self._bounds), "+Inf")
        pairs = zip(names, itertools.accumulate(self._counts.copy()), strict=True)
        return list(pairs)[0 if with_finer else self._finer_count :]


class GenerationStatistics:
    """Of one model version. While it is reloaded, both engines are among its `engines`."""

    def __init__(self, context_length: int) -> None:
        self.engines: list[Callable[[], Occupancy]] = []
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.preemptions = self.failovers = 0
        self.finished = dict.fromkeys((*get_args(FinishReason), "abort"), 0)
        powers = (10**n for n in range(len(str(context_length))))
        lengths = [x for power in powers for m in (1, 2, 5) if (x := m * power) <= context_length]
        self.prompt_lengths, self.generated_lengths = Distribution(lengths), Distribution(lengths)
        self.first_token_s = Distribution(_FIRST_TOKEN_S)
        self.inter_token_s = Distribution(_INTER_TOKEN_S, _FINER_S)
        self.queue_s = Distribution(_SEQUENCE_S, _FINER_S)
        self.sequence_s = Distribution(_SEQUENCE_S, _FINER_S)

    def occupancy(self) -> Occupancy:
        each_engine = [read() for read in self.engines.copy()]
        return Occupancy(*map(sum, zip(*each_engine, strict=True)))


# By model and version.
Generations = Mapping[tuple[str, str], GenerationStatistics]


class _Series(NamedTuple):
    """An attribute of Occupancy or GenerationStatistics. It has no vLLM name if that is empty."""

    attribute: str
    name: str
    vllm_name: str
    text: str


_GAUGES = (
    _Series("running", "running_sequences", "num_requests_running", "Sequences that hold blocks."),
    _Series(
        "waiting", "waiting_sequences", "num_requests_waiting", "Sequences that wait for blocks."
    ),
    _Series(
        "cache_usage",
        "kv_cache_usage_ratio",
        "kv_cache_usage_perc",
        "The share of the KV cache that running sequences hold, from 0 to 1.",
    ),
    _Series("blocks", "kv_cache_blocks", "", f"The KV cache's blocks of {BLOCK_TOKENS} tokens."),
)
_COUNTERS = (
    _Series(
        "prompt_tokens", "prompt_tokens_total", "prompt_tokens_total", "Tokens of prompts read."
    ),
    _Series(
        "cached_tokens",
        "cached_prompt_tokens_total",
        "prefix_cache_hits_total",
        "Those of them that the prefix cache held.",
    ),
    _Series("prompt_tokens", "", "prefix_cache_queries_total", "Tokens sought in the cache."),
    _Series(
        "generated_tokens", "generated_tokens_total", "generation_tokens_total", "Tokens generated."
    ),
    _Series(
        "preemptions",
        "preemptions_total",
        "num_preemptions_total",
        "Times that a sequence gave up its blocks to others, to be prefilled again later.",
    ),
    _Series("failovers", "failovers_total", "", "Times that a sequence left a dead NPC cluster."),
)
_HISTOGRAMS = (
    _Series(
        "prompt_lengths",
        "sequence_prompt_tokens",
        "request_prompt_tokens",
        "Tokens in a finished sequence's prompt.",
    ),
    _Series(
        "generated_lengths",
        "sequence_generated_tokens",
        "request_generation_tokens",
        "Tokens that a finished sequence generated.",
    ),
    _Series(
        "queue_s",
        "sequence_queue_host_seconds",
        "request_queue_time_seconds",
        "Measured host time from a sequence's arrival to its first step.",
    ),
    _Series(
        "first_token_s",
        "first_token_host_seconds",
        "time_to_first_token_seconds",
        "Measured host time from a sequence's arrival to its first token.",
    ),
    _Series(
        "inter_token_s",
        "inter_token_host_seconds",
        "inter_token_latency_seconds",
        "Measured host time between two tokens of a sequence.",
    ),
    _Series(
        "sequence_s",
        "sequence_host_seconds",
        "e2e_request_latency_seconds",
        "Measured host time from a sequence's arrival to its last token.",
    ),
)
_FINISHED = _Series(
    "finished",
    "finished_sequences_total",
    "request_success_total",
    "Sequences that have ended, by reason: stop, length, or abort if they did not finish.",
)


class GenerationCollector:
    """With `as_vllm` it has vLLM's names and labels, where `engine` is the model's version."""

    def __init__(self, read: Callable[[], Generations], as_vllm: bool = False) -> None:
        self._read, self._as_vllm = read, as_vllm
        self._labels = ("model_name", "engine") if as_vllm else ("model", "version")

    def collect(self) -> Iterator[Metric]:
        yield from self.gauges()
        models = self._read()
        for name, series in self._named(_COUNTERS):
            values = {key: getattr(each, series.attribute) for key, each in models.items()}
            yield family(name, series.text, self._labels, values)
        ((name, series),) = self._named([_FINISHED])
        ends = {(*key, x): n for key, each in models.items() for x, n in each.finished.items()}
        reason = "finished_reason" if self._as_vllm else "reason"
        yield family(name, series.text, (*self._labels, reason), ends)
        for name, series in self._named(_HISTOGRAMS):
            histogram = HistogramMetricFamily(name, series.text, labels=self._labels)
            for key, each in models.items():
                counted: Distribution = getattr(each, series.attribute)
                histogram.add_metric(key, counted.buckets(not self._as_vllm), counted.total)
            yield histogram

    def gauges(self) -> Iterator[Metric]:
        """All that the Gateway API's endpoint picker reads."""
        models = {key: each.occupancy() for key, each in self._read().items()}
        for name, series in self._named(_GAUGES):
            values = {key: getattr(each, series.attribute) for key, each in models.items()}
            yield family(name, series.text, self._labels, values)
        if self._as_vllm:
            sizes = {(*key, str(BLOCK_TOKENS), str(x.blocks)): 1 for key, x in models.items()}
            labels = (*self._labels, "block_size", "num_gpu_blocks")
            yield family("vllm:cache_config_info", "The KV cache's size.", labels, sizes)

    def _named(self, table: Sequence[_Series]) -> list[tuple[str, _Series]]:
        if self._as_vllm:
            return [(f"vllm:{each.vllm_name}", each) for each in table if each.vllm_name]
        return [(f"stc_serving_{each.name}", each) for each in table if each.name]


class GaugeCollector:
    """Only another's gauges, for a scraper that comes many times a second."""

    def __init__(self, whole: GenerationCollector) -> None:
        self._whole = whole

    def collect(self) -> Iterator[Metric]:
        return self._whole.gauges()
