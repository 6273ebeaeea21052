"""What the chart renders for the daemons' traffic."""

from unittest.mock import ANY

import pytest

from tests.support.chart import pods, render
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


def test_a_token_is_required_unless_that_is_turned_off():
    closed, opened = render({}), render({"serving": {"allowAnonymous": True}})
    assert "--token-file" in flags_of(daemon_pod(closed)["spec"]["containers"][0])
    assert closed["Secret", "npu-serving-tokens"].keys().isdisjoint({"data", "stringData"})
    assert "token" not in str(daemon_pod(opened)["spec"]["containers"])
    for manifests in (opened, render({"serving": {"tokenSecret": "mine"}})):
        assert not any(kind == "Secret" for kind, _ in manifests)
        assert "secrets" not in str(manifests["Role", "npu-controller"])


@pytest.mark.parametrize(("surge", "unavailable"), [(0, 1), (2, 0), ("10%", 0)])
def test_a_rollout_either_surges_or_leaves_nodes_unavailable(surge, unavailable):
    spec = render({"serving": {"maxSurge": surge}})["DaemonSet", "npu-serving"]["spec"]
    limits = spec["updateStrategy"]["rollingUpdate"]
    assert limits == {"maxSurge": surge, "maxUnavailable": unavailable}


def test_a_pod_has_time_to_drain_after_its_delay():
    spec = daemon_pod(render({"serving": {"shutdownDelaySeconds": 7, "drainSeconds": 20}}))["spec"]
    assert flags_of(spec["containers"][0])["--shutdown-delay"] == "7"
    assert spec["terminationGracePeriodSeconds"] == 27


def test_each_secret_is_mounted_where_its_flags_look_and_no_probe_needs_it():
    tls = {"secret": "1e3", "requireClientCertificate": True}
    values = {"tls": tls, "tokenSecret": "true"}
    spec = daemon_pod(render({"serving": values, "npuModels": {"credentialsSecret": "0"}}))["spec"]
    (container,) = spec["containers"]
    secrets = {x["name"]: x["secret"]["secretName"] for x in spec["volumes"] if "secret" in x}
    folders = {x["mountPath"]: secrets.get(x["name"]) for x in container["volumeMounts"]}
    flags = flags_of(container)
    assert folders[flags.pop("--credentials-dir")] == "0"
    paths = {flag: x.rpartition("/") for flag, x in flags.items() if x.startswith("/etc")}
    assert {flag: (folders[folder], key) for flag, (folder, _, key) in paths.items()} == {
        "--tls-cert": ("1e3", "tls.crt"),
        "--tls-key": ("1e3", "tls.key"),
        "--tls-client-ca": ("1e3", "ca.crt"),
        "--tls-peer-ca": ("1e3", "ca.crt"),
        "--token-file": ("true", "tokens"),
    }
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["httpGet"]["port"] == "metrics"


def test_a_policy_with_no_peers_admits_only_the_daemons_and_their_test():
    def rules(**peers):
        manifests = render({"serving": {"networkPolicy": {"enabled": True, **peers}}})
        ingress = manifests["NetworkPolicy", "npu-serving"]["spec"]["ingress"]
        return {port["port"]: rule["from"] for rule in ingress for port in rule["ports"]}

    templates = pods(render({}))
    daemons = {"podSelector": {"matchLabels": templates["npu-serving"]["metadata"]["labels"]}}
    own = rules(clients=[], scrapers=[])
    assert own == {8000: [daemons, ANY], 8001: [daemons, ANY]}
    tester = own[8000][1]["podSelector"]["matchLabels"]
    assert tester.items() <= templates["npu-test-client"]["metadata"]["labels"].items()
    callers = [*own[8000], {"podSelector": {}}]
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
