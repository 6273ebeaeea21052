"""The daemons: rate, errors, latency by stage, batches, queues and compilations, by model."""

from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units

from helm.dashboards.page import Line, choices, page
from helm.dashboards.panels import (
    Figure,
    Origin,
    Panel,
    graph,
    number,
    quantile,
    rate,
    share,
    trouble,
)

# The outcomes that are the service's fault, as in the alert. A draining daemon's is not one.
FAILURES = (
    "bad_model|device_error|internal_error|memory_full|model_unavailable|out_of_memory|"
    "queue_full|queue_timeout"
)

_DAEMONS = 'namespace=~"$namespace", node=~"$node"'
_MODELS = f'{_DAEMONS}, model=~"$model"'
# The controller's `node` is where it happens to run, so that filter does not apply.
_DECLARED = 'namespace=~"$namespace", model=~"$model"'
_REQUESTS = rate(f"stc_serving_requests_total{{{_MODELS}}}")
_FAILED = rate(f'stc_serving_requests_total{{{_MODELS}, outcome=~"{FAILURES}"}}')
_QUEUED = f"stc_serving_queued_requests{{{_MODELS}}}"
_READY = (
    f"sum by (namespace, model) (stc_serving_model_ready{{{_DECLARED}}})"
    f" or max by (namespace, model) (stc_controller_model_ready_nodes{{{_DECLARED}}})"
)
_IDLE = "No requests"

_RATE = Figure("Requests", units.RequestsPerSecond, Origin.MEASURED, "Those that have ended.")
_ERRORS = Figure(
    "Errors",
    units.PercentUnit,
    Origin.STATE,
    "The share of requests that the service failed, or 0 if none came. Callers' mistakes and"
    " a draining daemon's refusals are not errors.",
)
_WAITING = Figure("Queued requests", units.Short, Origin.STATE, "They wait for an NPC cluster.")


def build() -> models.Dashboard:
    # A model that no daemon could load is known only to the controller.
    known = '{__name__=~"stc_serving_model_ready|stc_controller_model_ready_nodes"'
    variables = [
        choices("namespace", "Namespace", "stc_serving_model_loads_total"),
        choices("model", "Model", known + ', namespace=~"$namespace"}'),
        choices("node", "Node", 'stc_serving_model_loads_total{namespace=~"$namespace"}'),
    ]
    sections = {
        "Now": [_now()],
        "Rate and errors": _traffic(),
        "Latency": _latency(),
        "Batches and queues": [_batches_and_queues()],
        "Sequences": [_sequences()],
        "Compilations": [_compilations()],
        "Models": [_models()],
    }
    return page("serving", "The inference daemons, by model.", variables, sections)


def _now() -> Line:
    served = Figure("Models served", units.Short, Origin.STATE, "Models that some node has ready.")
    missing = Figure("Models unavailable", units.Short, Origin.STATE, "No node has them ready.")
    latency = _duration("Host latency, p99", "The 99th percentile of all answered requests.")
    return [
        number(_RATE, f"sum({_REQUESTS})"),
        number(_ERRORS, share(f"sum({_FAILED})", f"sum({_REQUESTS})")),
        number(latency, _quantile(0.99, "total", "le")).no_value(_IDLE),
        number(_WAITING, f"sum({_QUEUED})"),
        number(served, f"sum(({_READY}) > bool 0)"),
        trouble(missing, f"sum(({_READY}) == bool 0)"),
    ]


def _traffic() -> list[Line]:
    def per_second(title: str, meaning: str, legend: str, query: str) -> Panel:
        figure = Figure(title, units.RequestsPerSecond, Origin.MEASURED, meaning)
        return graph(figure, {legend: query})

    overflows = Figure(
        "FP16 overflows",
        units.Short,
        Origin.STATE,
        "Requests repeated in FP32, or refused, since the model was loaded. See `stc hpaa`.",
    )
    overflowed = _by_model(f"stc_serving_fp16_overflows_total{{{_MODELS}}}")
    requests = _by_model(_REQUESTS)
    answered = rate(f'stc_serving_requests_total{{{_MODELS}, outcome="ok"}}')
    # Most outcomes never happen, and would crowd the legend.
    seen = f"sum by (outcome) ({_REQUESTS}) > 0 or sum by (outcome) ({answered})"
    by_node = f"sum by (node) ({_REQUESTS})"
    forwarded = _by_model(rate(f"stc_serving_forwarded_requests_total{{{_MODELS}}}"))
    return [
        [
            graph(_RATE, {"{{model}}": requests}),
            graph(_ERRORS, {"{{model}}": share(_by_model(_FAILED), requests)}),
            graph(overflows, {"{{model}}": overflowed}),
        ],
        [
            per_second("Requests by outcome", "Callers' mistakes too.", "{{outcome}}", seen),
            per_second("Requests by node", "Where they were run.", "{{node}}", by_node),
            per_second(
                "Forwarded requests",
                "Those that a daemon passed on to a node that has the model.",
                "{{model}}",
                f"{forwarded} or 0 * {requests}",
            ),
        ],
    ]


def _latency() -> list[Line]:
    def stage(name: str, meaning: str) -> Panel:
        figure = _duration(f"Host latency: {name}", f"{meaning} A gap means no answered requests.")
        lines = {
            "{{model}} p50": _quantile(0.5, name, "model, le"),
            "{{model}} p99": _quantile(0.99, name, "model, le"),
        }
        return graph(figure, lines).no_value(_IDLE)

    return [
        [
            stage("total", "From decoding the inputs to encoding the outputs."),
            stage("queue", "The wait for a cluster, and for any compiling."),
            stage("compute", "The run of the request's batch."),
        ]
    ]


def _batches_and_queues() -> Line:
    rows, runs = (
        _by_model(rate(f"stc_serving_batch_rows_{part}{{{_MODELS}}}")) for part in ("sum", "count")
    )
    size = Figure("Batch size", units.Short, Origin.STATE, "Mean rows in a run; a gap if none ran.")
    pace = Figure("Batches", units.OpsPerSecond, Origin.MEASURED, "Runs of the model.")
    longest = Figure(
        "Longest queue", units.Short, Origin.STATE, "On any one daemon, whose limit it may reach."
    )
    return [
        graph(size, {"{{model}}": f"{rows} / ({runs} > 0)"}).no_value(_IDLE),
        graph(pace, {"{{model}}": runs}),
        graph(_WAITING, {"{{model}}": _by_model(_QUEUED)}),
        graph(longest, {"{{model}}": f"max by (model) ({_QUEUED})"}),
    ]


def _compilations() -> Line:
    def total(name: str) -> str:
        return _by_model(f"stc_serving_{name}_total{{{_MODELS}}}")

    programs = Figure(
        "Programs compiled",
        units.Short,
        Origin.STATE,
        "By the model's load and since. It is flat unless requests need new programs.",
    )
    spent = _duration("Host time compiling", "The total for those programs.")
    wait = _duration("Host wait for programs", "The mean for a request, or 0 if none came.")
    waited = _by_model(rate(f"stc_serving_compile_wait_host_seconds_total{{{_MODELS}}}"))
    return [
        graph(programs, {"{{model}}": total("compilations")}),
        graph(spent, {"{{model}}": total("compile_host_seconds")}),
        graph(wait, {"{{model}}": share(waited, _by_model(_REQUESTS))}),
    ]


def _sequences() -> Line:
    active = Figure("Active sequences", units.Short, Origin.STATE, "Of stateful models.")
    ends = Figure(
        "Sequences ended",
        units.OpsPerSecond,
        Origin.MEASURED,
        "Callers lose their state by any reason but finished and restarted.",
    )
    state = Figure("Sequence state", units.BytesIEC, Origin.STATE, "Implicit state in DDR.")
    ended = rate(f"stc_serving_stateful_sequence_ends_total{{{_MODELS}}}")
    return [
        graph(active, {"{{model}}": _by_model(f"stc_serving_stateful_sequences{{{_MODELS}}}")}),
        graph(ends, {"{{reason}}": f"sum by (reason) ({ended})"}),
        graph(state, {"{{model}}": _by_model(f"stc_serving_sequence_state_bytes{{{_MODELS}}}")}),
    ]


def _models() -> Line:
    def of_controller(state: str) -> str:
        return f"max by (namespace, model) (stc_controller_model_{state}_nodes{{{_DECLARED}}})"

    ready = Figure("Ready nodes", units.Short, Origin.STATE, "Nodes on which the model answers.")
    lacking = Figure(
        "Unready nodes", units.Short, Origin.STATE, "Nodes that lack an NPUModel meant for them."
    )
    loads = Figure("Loads", units.Short, Origin.STATE, "Loads by the daemons that run now.")
    replaced = Figure(
        "Replaced pods",
        units.Short,
        Origin.STATE,
        "Daemons with no healthy cluster that the controller has replaced since it started.",
    )
    unready = {
        "{{model}}": f"{of_controller('desired')} - {of_controller('ready')}",
        "{{model}} failed": of_controller("failed"),
    }
    results = f"sum by (result) (stc_serving_model_loads_total{{{_DAEMONS}}})"
    replacements = 'sum(stc_controller_pod_replacements_total{namespace=~"$namespace"})'
    return [
        graph(ready, {"{{model}}": _READY}),
        graph(lacking, unready),
        graph(loads, {"{{result}}": results}),
        graph(replaced, {"pods": replacements}),
    ]


def _duration(title: str, meaning: str) -> Figure:
    return Figure(title, units.Seconds, Origin.MEASURED, meaning)


def _by_model(query: str) -> str:
    """A request that is refused before it reaches a model has no such label."""
    return f'label_replace(sum by (model) ({query}), "model", "(no model)", "model", "")'


def _quantile(fraction: float, stage: str, labels: str) -> str:
    buckets = rate(f'stc_serving_request_host_seconds_bucket{{{_MODELS}, stage="{stage}"}}')
    return quantile(fraction, buckets, labels)
