import os
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from serving.models.collectors import TritonCollector
from serving.telemetry.generation import GenerationCollector, GenerationStatistics
from serving.telemetry.metrics import Metrics
from tests.support.daemons import STC, announced, scrape
from tests.support.mock_api_server import MockApiServer
from tests.support.paths import REPOSITORY

MANUAL = REPOSITORY / "docs" / "reference/metrics.md"


def test_requests_are_counted_by_outcome_and_timed_by_stage(daemon):
    def counts():
        return np.array(
            [
                daemon.metric("stc_serving_requests_total", model="lookup", outcome=outcome)
                for outcome in ("ok", "invalid_input")
            ]
            + [
                daemon.metric("stc_serving_request_host_seconds_count", model="lookup", stage=stage)
                for stage in ("queue", "compute", "total")
            ]
        )

    before = counts()
    for _ in range(3):
        daemon.infer("lookup", {"ids": np.array([1])})
    with pytest.raises(InferenceServerException):
        daemon.infer("lookup", {"ids": np.array([1.0])})
    assert (counts() - before).tolist() == [3, 1, 3, 3, 3]
    assert daemon.metric("stc_serving_model_ready", model="lookup", version="1") == 1


@pytest.mark.parametrize(("model", "version"), [("made-up", ""), ("lookup", "made-up")])
def test_a_callers_text_never_becomes_a_label(daemon, model, version):
    before = daemon.metric("stc_serving_requests_total", outcome="unknown_model")
    with pytest.raises(InferenceServerException):
        daemon.infer(model, {"ids": np.array([1])}, model_version=version)
    assert daemon.metric("stc_serving_requests_total", outcome="unknown_model") == before + 1
    assert "made-up" not in daemon.scrape()


def families_of(url, names):
    page = scrape(f"{url}?{'&'.join(f'name[]={name}' for name in names)}")
    return {family.name for family in text_string_to_metric_families(page)}


def test_a_scrape_can_choose_the_daemons_metrics_by_name(daemon):
    names = {"stc_serving_model_ready", "process_open_fds"}
    assert families_of(daemon.metrics_url, names) == names


def test_a_scrape_can_choose_the_controllers_metrics_by_name(tmp_path):
    command = [STC, "controller", "--daemonset=npu-serving", "--metrics-port=0"]
    with MockApiServer(tmp_path / "kubeconfig") as api:  # It need never answer.
        environ = os.environ | api.environ | {"POD_NAMESPACE": "default"}
        with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as process:
            try:
                found = families_of(announced(process, "metrics"), ["process_open_fds"])
            finally:
                process.kill()
    assert found == {"process_open_fds"}


def test_tritons_names_are_known_to_the_registry_before_there_is_a_model():
    registry = CollectorRegistry(auto_describe=True)
    registry.register(TritonCollector(SimpleNamespace(served=list)))
    assert "nv_inference_count" in {family.name for family in registry.collect()}


def test_the_manual_lists_exactly_the_metrics_that_are_served(daemon):
    served = {}
    language_models = GenerationCollector(lambda: {("m", "1"): GenerationStatistics(1)})
    metrics = Metrics(others := CollectorRegistry())
    for each in (*vars(metrics).values(), *metrics.sequences.families):
        if names := getattr(each, "_labelnames", ()):
            each.labels(*names)
    with_series = {x.name: x for x in (*others.collect(), *language_models.collect())}
    for family in text_string_to_metric_families(daemon.scrape()):
        if not family.name.startswith("process_"):
            name = family.name + ("_total" if family.type == "counter" else "")
            sample = (family.samples or with_series[family.name].samples)[0]
            labels = ", ".join(sorted(sample.labels.keys() - {"le"}))
            served[name] = f"| `{name}` | {family.type} | {labels} | {family.documentation} |"
    listed = re.findall(r"^\| `stc_serving_.*", MANUAL.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(served.values())
