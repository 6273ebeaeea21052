"""Tasks: the texts, images and clips that models answer, and the decoding of callers' files."""

from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units

from helm.dashboards.page import Line, choices, page
from helm.dashboards.panels import Figure, Origin, graph, quantile, rate

_NODES = '{namespace=~"$namespace", node=~"$node"}'
_MODELS = '{namespace=~"$namespace", node=~"$node", model=~"$model"}'


def build() -> models.Dashboard:
    known = "stc_serving_task_inputs_total"
    variables = [
        choices("namespace", "Namespace", known),
        choices("model", "Model", known + '{namespace=~"$namespace"}'),
        choices("node", "Node", known + '{namespace=~"$namespace"}'),
    ]
    sections = {"Work": [_work()], "Decoding": [_decoding()]}
    return page("tasks", "The daemons' text, image and audio tasks.", variables, sections)


def _work() -> Line:
    def per_second(title: str, meaning: str) -> Figure:
        return Figure(title, units.CountsPerSecond, Origin.MEASURED, meaning)

    inputs = per_second("Inputs", "Texts, pairs of texts, images and clips that were answered.")
    tokens = per_second("Encoded tokens", "Of the text tasks, which pad no text.")
    audio = Figure("Audio", units.Short, Origin.MEASURED, "Seconds of it in each second.")
    return [
        graph(inputs, {"{{model}} {{task}}": _rate("model, task", f"task_inputs_total{_MODELS}")}),
        graph(tokens, {"{{model}}": _rate("model", f"encoded_tokens_total{_MODELS}")}),
        graph(audio, {"{{model}}": _rate("model", f"audio_seconds_total{_MODELS}")}),
    ]


def _decoding() -> Line:
    files = Figure("Decoded files", units.CountsPerSecond, Origin.MEASURED, "Of all models.")
    seconds = Figure("Host time to decode, p95", units.Seconds, Origin.MEASURED, "Of one file.")
    waiting = Figure("Waiting files", units.Short, Origin.STATE, "For a decoding process.")
    by_outcome = _rate("kind, outcome", f"decoded_files_total{_NODES}")
    buckets = rate(f"stc_serving_decoding_host_seconds_bucket{_NODES}")
    return [
        graph(files, {"{{kind}} {{outcome}}": f"{by_outcome} > 0"}).no_value("No files"),
        graph(seconds, {"{{kind}}": quantile(0.95, buckets, "kind, le")}).no_value("No files"),
        graph(waiting, {"{{kind}}": f"sum by (kind) (stc_serving_decoding_queued_files{_NODES})"}),
    ]


def _rate(labels: str, counter: str) -> str:
    return f"sum by ({labels}) ({rate(f'stc_serving_{counter}')})"
