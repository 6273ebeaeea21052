"""The chart passes its own test and leaves nothing behind, with default values or others."""

from tests.e2e.examples import card_of
from tests.e2e.kubectl import TIMEOUT_S, wait_for
from tests.e2e.release import NAME

KINDS = "all,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"


def leftovers(release):
    selector = f"--selector=app.kubernetes.io/instance={NAME}"
    return release.namespace.kubectl("get", KINDS, "--all-namespaces", selector, "--output=name")


def check_test_and_uninstall(release, prefix):
    nodes = release.nodes()
    assert "Succeeded" in release.helm("test", NAME, f"--timeout={TIMEOUT_S}s")
    assert leftovers(release)
    assert all(node.labels(prefix) for node in nodes)

    release.uninstall()
    wait_for("the chart's objects to go", lambda: not leftovers(release))
    assert not any(node.labels(prefix) for node in nodes)


def test_with_default_values(release):
    check_test_and_uninstall(release, "stream.com")


def test_with_another_prefix_folder_and_mode(any_release):
    release = any_release
    release.uninstall()
    values = {
        "resourcePrefix": "example.org",
        "stateDir": "/var/lib/stream-npu-test",
        "plugin": {"cards": [{"count": 1, "mode": "cluster"}], "health": {"eccThreshold": 10**6}},
        "serving": {"devices": {"count": 2, "mode": "cluster"}},
    }
    try:
        release.install(values)
        assert {card_of(pod) for pod in release.pods("serving")} == {0}
        check_test_and_uninstall(release, "example.org")
    finally:
        release.uninstall()
