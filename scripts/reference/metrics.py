"""metrics.md: the metrics that the exporter, the daemon and the controller really give."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.parser import text_string_to_metric_families

from deviceplugin.exporter.attribution import Attribution
from deviceplugin.exporter.collector import NodeCollector
from scripts.reference.markdown import document, table
from serving.k8s.controller.controller import Controller
from serving.telemetry.generation import GenerationCollector, GenerationStatistics
from serving.telemetry.metrics import Metrics
from serving.telemetry.sequences import SequenceMetrics, SequenceSeries

_MOST_LABELS = 16


def page() -> str:
    with tempfile.TemporaryDirectory() as folder:
        exporter, daemon = _exporter_metrics(Path(folder)), list(_daemon_metrics(folder))
    return document(
        "Metrics",
        "## The exporter",
        "On port 9836. [Monitoring](../kubernetes/monitoring.md#the-exporter) explains the labels.",
        _table(exporter),
        "## The daemon",
        "On port 8002. [The daemon's page](../serving/daemon.md#metrics) explains the labels.",
        _table(each for each in daemon if each.samples),
        "## Tasks",
        "On the same port, for models with [a task](../serving/daemon.md#tasks).",
        _table(_task_metrics(daemon)),
        "## Sequences",
        "On the same port, for [stateful models](../serving/sequences.md).",
        _table(_sequence_metrics()),
        "## Language models",
        "On the same port. [Generation on a cluster](../generation/kubernetes.md#metrics) has "
        "vLLM's names for them.",
        _table(GenerationCollector(lambda: {("", ""): GenerationStatistics(1)}).collect()),
        "## The controller",
        "On port 8002. See [NPUModels](../kubernetes/npumodels.md#the-controller).",
        _table(_controller_metrics()),
    )


def _exporter_metrics(empty: Path) -> Iterable[Metric]:
    return NodeCollector(
        empty, empty, empty, lambda: Attribution(frozenset(), None, False)
    ).collect()


def _daemon_metrics(folder: str) -> Iterable[Metric]:
    """Scraped from a real daemon, so that no collector can be missed."""
    command = [str(Path(sys.executable).with_name("stc")), "serve", "builtin://digits"]
    command += ["--http-port=0", "--grpc-port=0", "--metrics-port=0", f"--cache-dir={folder}"]
    # With no STC_ variable, the daemon makes an embedded card in TMPDIR.
    environ = {k: v for k, v in os.environ.items() if not k.startswith("STC_")} | {"TMPDIR": folder}
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            url = next(x.split()[1] for x in daemon.stdout or () if x.startswith("metrics"))
            with build_opener(ProxyHandler({})).open(url) as response:
                return text_string_to_metric_families(response.read().decode())
        finally:
            daemon.terminate()


def _task_metrics(daemon: Iterable[Metric]) -> Iterable[Metric]:
    """Those that a model with no task lacks."""
    metrics, listed = (
        Metrics(registry := CollectorRegistry()),
        {x.name for x in daemon if x.samples},
    )
    metrics.task_inputs.labels("", "", "")
    metrics.encoded_tokens.labels("", "")
    metrics.audio_seconds.labels("", "")
    for family in registry.collect():
        if family.samples and family.name not in listed:
            yield family


def _sequence_metrics() -> Iterable[Metric]:
    SequenceSeries(SequenceMetrics(registry := CollectorRegistry()), "", "")
    return registry.collect()


def _controller_metrics() -> Iterable[Metric]:
    Controller(None, "default", "npu-serving", 0, registry := CollectorRegistry())
    return registry.collect()


def _table(families: Iterable[Metric]) -> str:
    ours = (family for family in families if family.name.startswith("stc_"))
    return table(["Name", "Type", "Labels", "Meaning"], map(_row, ours))


def _row(family: Metric) -> tuple[str, str, str, str]:
    if not family.samples:  # Only a series shows a family's label names.
        family.add_metric([""] * _MOST_LABELS, 0)
    name = family.name + ("_total" if family.type == "counter" else "")
    labels = sorted(family.samples[0].labels.keys() - {"le"})
    return f"`{name}`", family.type, ", ".join(labels), family.documentation
