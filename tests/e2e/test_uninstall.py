"""The chart passes its own test and leaves nothing behind, with default values or others."""

import json

import pytest

from tests.e2e.examples import card_of
from tests.e2e.kubectl import TIMEOUT_S, wait_for
from tests.e2e.release import NAME
from tests.support.commands import CommandError, run
from tests.support.paths import CHART

pytestmark = pytest.mark.long

KINDS = (
    "all,configmaps,secrets,serviceaccounts,resourcequotas,priorityclasses,"
    "roles,rolebindings,clusterroles,clusterrolebindings,"
    "validatingadmissionpolicies,validatingadmissionpolicybindings"
)


def leftovers(release):
    selector = f"--selector=app.kubernetes.io/instance={NAME}"
    return release.namespace.kubectl("get", KINDS, "--all-namespaces", selector, "--output=name")


def check_test_and_uninstall(release, prefix):
    nodes = release.nodes()
    assert release.helm("test", NAME, f"--timeout={TIMEOUT_S}s").count("Succeeded") == 2
    assert leftovers(release)
    assert all(node.labels(prefix) for node in nodes)

    release.uninstall()
    wait_for("the chart's objects to go", lambda: not leftovers(release))
    assert not any(node.labels(prefix).keys() - {"card-config"} for node in nodes)


def test_the_hooks_do_no_harm_when_they_are_applied_with_the_rest(release):
    hooks = release.helm("template", NAME, CHART, "--show-only=templates/uninstall.yaml")
    release.namespace.kubectl("apply", "--filename=-", stdin=hooks)
    try:
        options = ("--for=condition=Complete", f"--timeout={TIMEOUT_S}s")
        release.namespace.kubectl("wait", *options, "jobs", "--all")
        assert all(node.labels() for node in release.nodes())
    finally:
        release.namespace.kubectl("delete", "--filename=-", stdin=hooks)


def test_with_default_values(release):
    check_test_and_uninstall(release, "stream.com")


def test_with_another_prefix_folder_and_mode_and_cards_by_label(any_release, cluster):
    release = any_release
    release.uninstall()
    first, *others = sorted(node["metadata"]["name"] for node in cluster.get("nodes"))
    cluster.kubectl("label", "node", first, "example.org/card-config=big")
    values = {
        "resourcePrefix": "example.org",
        "stateDir": "/var/lib/stream-npu-test",
        "plugin": {
            "cards": [{"count": 1, "mode": "cluster"}],
            "health": {"eccThreshold": 10**6},
            "configs": {"big": {"cards": [{"count": 3, "mode": "cluster"}]}},
        },
        "serving": {"devices": {"count": 2, "mode": "cluster"}},
    }
    try:
        release.helm("install", NAME, CHART, values=values)

        def ready_daemons():
            return [pod for pod in release.pods("serving") if pod.is_ready()]

        wait_for("a daemon on each node", lambda: len(ready_daemons()) == 1 + len(others))
        counts = {node.name: node.labels("example.org")["npu.count"] for node in release.nodes()}
        assert counts == {first: "3"} | dict.fromkeys(others, "1")
        assert {card_of(pod) for pod in release.pods("serving")} == {0}
        check_test_and_uninstall(release, "example.org")
    finally:
        release.uninstall()
        cluster.kubectl("label", "node", first, "example.org/card-config-")


def test_helm_3_waits_for_the_only_daemon(any_release, cluster):
    def helm_3(timeout_s, **serving):
        node = cluster.get("nodes")[0]["metadata"]["name"]
        values = {"nodeSelector": {"kubernetes.io/hostname": node}, "serving": serving}
        options = ["--kubeconfig", cluster.kubeconfig, "--namespace", NAME, "--values=-"]
        command = ["upgrade", "--install", NAME, CHART, "--wait", f"--timeout={timeout_s}s"]
        run("helm3", *command, *options, stdin=json.dumps(values))

    any_release.uninstall()
    try:
        helm_3(TIMEOUT_S, shutdownDelaySeconds=0)
        assert [pod.is_ready() for pod in any_release.pods("serving")] == [True]
        with pytest.raises(CommandError, match="deadline"):
            helm_3(25, models=["/missing.onnx"])
    finally:
        any_release.uninstall()
