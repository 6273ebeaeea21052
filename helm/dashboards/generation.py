"""Language models: tokens, their latency, sequences and the KV cache, by model."""

from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units

from helm.dashboards.page import Line, choices, page
from helm.dashboards.panels import Figure, Origin, Panel, graph, number, quantile, rate, share

_FILTERS = '{namespace=~"$namespace", node=~"$node", model=~"$model"}'
_IDLE = "No requests"

_GENERATED = Figure("Generated tokens", units.CountsPerSecond, Origin.MEASURED, "By all callers.")
_RUNNING = Figure("Running sequences", units.Short, Origin.STATE, "They hold KV cache blocks.")
_WAITING = Figure("Waiting sequences", units.Short, Origin.STATE, "They wait for blocks.")
_USAGE = Figure(
    "KV cache in use", units.PercentUnit, Origin.STATE, "By running sequences, on the fullest node."
)


def build() -> models.Dashboard:
    known = "stc_serving_kv_cache_blocks"
    variables = [
        choices("namespace", "Namespace", known),
        choices("model", "Model", known + '{namespace=~"$namespace"}'),
        choices("node", "Node", known + '{namespace=~"$namespace"}'),
    ]
    sections = {
        "Overview": [_overview()],
        "Throughput": [_throughput()],
        "Latency": [_latency()],
        "Sequences": [_sequences()],
        "KV cache": [_cache()],
    }
    return page("generation", "The daemons' language models.", variables, sections)


def _overview() -> Line:
    first = Figure("Host time to first token, p95", units.Seconds, Origin.MEASURED, "Of all.")
    buckets = rate(_series("first_token_host_seconds_bucket"))
    return [
        number(_GENERATED, f"sum({rate(_series('generated_tokens_total'))})"),
        number(first, quantile(0.95, buckets, "le")).no_value(_IDLE),
        number(_WAITING, f"sum({_series('waiting_sequences')})"),
        number(_USAGE, f"max({_series('kv_cache_usage_ratio')})"),
    ]


def _throughput() -> Line:
    prompts = Figure("Prompt tokens", units.CountsPerSecond, Origin.MEASURED, "Cached ones too.")
    ended = Figure(
        "Sequences by end",
        units.RequestsPerSecond,
        Origin.MEASURED,
        "An abort is a caller who left, a timeout or an error.",
    )
    by_reason = f"sum by (reason) ({rate(_series('finished_sequences_total'))})"
    return [
        graph(_GENERATED, {"{{model}}": _rate("generated_tokens_total")}),
        graph(prompts, {"{{model}}": _rate("prompt_tokens_total")}),
        graph(ended, {"{{reason}}": by_reason}),
    ]


def _latency() -> Line:
    def seconds(title: str, meaning: str, name: str) -> Panel:
        figure = Figure(f"Host time {title}", units.Seconds, Origin.MEASURED, meaning)
        return _percentiles(figure, f"{name}_host_seconds")

    return [
        seconds("in the queue", "Until a sequence's first step.", "sequence_queue"),
        seconds("to first token", "The queue and the prefill.", "first_token"),
        seconds("between tokens", "Others' prefills and a failover lengthen it.", "inter_token"),
        seconds("to last token", "From a sequence's arrival.", "sequence"),
    ]


def _sequences() -> Line:
    def tokens(title: str, name: str) -> Panel:
        figure = Figure(title, units.Short, Origin.STATE, "In tokens, of finished sequences.")
        return _percentiles(figure, f"sequence_{name}_tokens")

    return [
        graph(_RUNNING, {"{{model}}": f"sum by (model) ({_series('running_sequences')})"}),
        graph(_WAITING, {"{{model}}": f"sum by (model) ({_series('waiting_sequences')})"}),
        tokens("Prompt length", "prompt"),
        tokens("Answer length", "generated"),
    ]


def _cache() -> Line:
    hits = Figure(
        "Prefix cache hits", units.PercentUnit, Origin.STATE, "The share of prompt tokens reused."
    )
    repeats = Figure(
        "Sequences prefilled again",
        units.CountsPerSecond,
        Origin.MEASURED,
        "After a preemption by a full cache, or a failover from a dead NPC cluster.",
    )
    reused = share(_rate("cached_prompt_tokens_total"), _rate("prompt_tokens_total"))
    causes = {
        "{{model}} preempted": _rate("preemptions_total"),
        "{{model}} failed over": _rate("failovers_total"),
    }
    return [
        graph(_USAGE, {"{{model}}": f"max by (model) ({_series('kv_cache_usage_ratio')})"}),
        graph(hits, {"{{model}}": reused}),
        graph(repeats, causes),
    ]


def _series(name: str) -> str:
    return f"stc_serving_{name}{_FILTERS}"


def _rate(counter: str) -> str:
    return f"sum by (model) ({rate(_series(counter))})"


def _percentiles(figure: Figure, histogram: str) -> Panel:
    buckets = rate(_series(f"{histogram}_bucket"))
    lines = {f"{{{{model}}}} p{n}": quantile(n / 100, buckets, "model, le") for n in (50, 95)}
    return graph(figure, lines).no_value(_IDLE)
