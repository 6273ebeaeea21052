"""What the chart renders for the daemons' traffic."""

import pytest

from tests.support.chart import render
from tests.support.commands import CommandError


def daemon_pod(manifests):
    return manifests["DaemonSet", "npu-serving"]["spec"]["template"]


def flags_of(container):
    return dict(each.split("=", 1) for each in container["args"] if "=" in each)


def test_both_services_lead_to_the_daemons():
    manifests = render({})
    services = [
        manifests["Service", name]["spec"] for name in ("npu-serving", "npu-serving-headless")
    ]
    assert [each.get("clusterIP") for each in services] == [None, "None"]
    for each in services:
        assert each["selector"] == daemon_pod(manifests)["metadata"]["labels"]
    assert ("NetworkPolicy", "npu-serving") not in manifests


def test_a_pod_has_time_to_drain_after_its_delay():
    spec = daemon_pod(render({"serving": {"shutdownDelaySeconds": 7, "drainSeconds": 20}}))["spec"]
    assert flags_of(spec["containers"][0])["--shutdown-delay"] == "7"
    assert spec["terminationGracePeriodSeconds"] == 27


def test_each_secret_is_mounted_where_its_flags_look_and_no_probe_needs_it():
    tls = {"secret": "1e3", "requireClientCertificate": True}
    spec = daemon_pod(render({"serving": {"tls": tls, "tokenSecret": "true"}}))["spec"]
    (container,) = spec["containers"]
    secrets = {x["name"]: x["secret"]["secretName"] for x in spec["volumes"] if "secret" in x}
    folders = {x["mountPath"]: secrets.get(x["name"]) for x in container["volumeMounts"]}
    paths = {flag: x.rpartition("/") for flag, x in flags_of(container).items() if x[0] == "/"}
    assert {flag: (folders[folder], key) for flag, (folder, _, key) in paths.items()} == {
        "--tls-cert": ("1e3", "tls.crt"),
        "--tls-key": ("1e3", "tls.key"),
        "--tls-client-ca": ("1e3", "ca.crt"),
        "--tls-peer-ca": ("1e3", "ca.crt"),
        "--token-file": ("true", "tokens"),
    }
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["httpGet"]["port"] == "metrics"


def test_a_policy_with_no_peers_admits_the_daemons_alone():
    def rules(**peers):
        manifests = render({"serving": {"networkPolicy": {"enabled": True, **peers}}})
        ingress = manifests["NetworkPolicy", "npu-serving"]["spec"]["ingress"]
        return {port["port"]: rule["from"] for rule in ingress for port in rule["ports"]}

    daemons = {"podSelector": {"matchLabels": daemon_pod(render({}))["metadata"]["labels"]}}
    assert rules(clients=[], scrapers=[]) == {8000: [daemons], 8001: [daemons]}
    callers = [daemons, {"podSelector": {}}]
    assert rules() == {8000: callers, 8001: callers, 8002: [{"namespaceSelector": {}}]}


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ({"tls": {"requireClientCertificate": True}}, "serving.tls.secret"),
        ({"maxUnavailable": "0%"}, "maxUnavailable"),
    ],
)
def test_bad_values_are_refused_by_name(values, field):
    with pytest.raises(CommandError, match=field):
        render({"serving": values})
