"""What the chart gives to Prometheus and Grafana."""

import json

import pytest
import yaml

from tests.monitoring.queries import dashboards
from tests.support.chart import render
from tests.support.commands import CommandError, installed, run
from tests.support.paths import CHART, REPOSITORY

ON = {"enabled": True, "labels": {"release": "true"}}


@pytest.fixture(scope="module")
def manifests():
    return render({"monitoring": {"serviceMonitor": ON, "prometheusRule": ON}})


def of_kind(manifests, *kinds):
    return [each for (kind, _), each in manifests.items() if kind in kinds]


def pods_with_metrics(manifests):
    """The metadata and the metrics port of each."""
    pods = [each["spec"]["template"] for each in of_kind(manifests, "DaemonSet", "Deployment")]
    return [
        (pod["metadata"], port["containerPort"])
        for pod in pods
        for port in pod["spec"]["containers"][0].get("ports", ())
        if port["name"] == "metrics"
    ]


def test_each_alert_fires_when_it_should_and_only_then():
    assert "SUCCESS" in run(
        installed("promtool"), "test", "rules", REPOSITORY / "tests/monitoring/alert_cases.yaml"
    )


def test_the_prometheus_rule_is_the_plain_rule_file(manifests):
    (rule,) = of_kind(manifests, "PrometheusRule")
    assert rule["spec"] == yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert rule["metadata"]["labels"]["release"] == "true"


def test_the_thresholds_are_values():
    limits = {"errorRatio": 0.00001, "latencySeconds": 2.5, "firstTokenSeconds": 3}
    (rule,) = of_kind(render({"monitoring": {"prometheusRule": ON | limits}}), "PrometheusRule")
    alerts = {each["alert"]: each["expr"] for g in rule["spec"]["groups"] for each in g["rules"]}
    assert "> 1e-05 #" in alerts["NPUServingErrors"]
    assert "> 2.5 #" in alerts["NPUServingSlow"]
    assert "> 3 #" in alerts["NPUFirstTokenSlow"]


@pytest.mark.parametrize(("name", "value"), [("errorRatio", 5), ("latencySeconds", 60)])
def test_a_threshold_that_could_never_be_passed_is_refused(name, value):
    with pytest.raises(CommandError, match=name):
        render({"monitoring": {"prometheusRule": {name: value}}})


def test_the_sidecar_finds_each_dashboard_unchanged(manifests):
    shipped = {
        name: json.loads(text)
        for each in of_kind(manifests, "ConfigMap")
        if each["metadata"]["labels"].get("grafana_dashboard") == "1"
        for name, text in each["data"].items()
    }
    assert shipped == {f"stream-npu-{name}.json": each for name, each in dashboards().items()}


def test_annotations_and_the_service_monitor_each_lead_to_every_metrics_port(manifests):
    (monitor,) = of_kind(manifests, "ServiceMonitor")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    services = [
        each["spec"]
        for each in of_kind(manifests, "Service")
        if wanted <= each["metadata"]["labels"].items()
    ]
    pods = pods_with_metrics(manifests)
    assert len(pods) == len(services) == 3
    for pod, port in pods:
        assert pod["annotations"]["prometheus.io/scrape"] == "true"
        assert pod["annotations"]["prometheus.io/port"] == str(port)
        (service,) = [s for s in services if s["selector"].items() <= pod["labels"].items()]
        assert service["ports"] == [{"name": "metrics", "port": port, "targetPort": "metrics"}]


def test_all_of_it_can_be_left_out():
    manifests = render(
        {"monitoring": {"scrapeAnnotations": False, "dashboards": {"enabled": False}}}
    )
    assert not of_kind(manifests, "ServiceMonitor", "PrometheusRule")
    assert "prometheus.io" not in json.dumps(list(manifests.values()))
    assert "grafana" not in json.dumps(list(manifests.values()))
