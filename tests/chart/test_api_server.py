"""The chart's policies, roles and generated token, on a real API server."""

import base64
import os
import subprocess
from contextlib import contextmanager

import pytest
import yaml

from tests.support.control_plane import MODELS, NODES, PODS, REPORTS, RefusedError, control_plane
from tests.support.daemons import STC, wait_until
from tests.support.manuals import code_blocks
from tests.support.paths import CHART

pytestmark = pytest.mark.slow

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
EVENTS = "/api/v1/namespaces/default/events"
SECRET = "/api/v1/namespaces/default/secrets/npu-serving-tokens"
DRY = "?dryRun=All"
MODEL = {
    "apiVersion": "stream.com/v1alpha1",
    "kind": "NPUModel",
    "metadata": {"name": "m"},
    "spec": {"source": "builtin://digits"},
}


def add_pod(api, name, node, account="default", **metadata):
    containers = [{"name": "it", "image": "it"}]
    spec = {"nodeName": node, "serviceAccountName": account, "containers": containers}
    return api.create(PODS, {"metadata": {"name": name, **metadata}, "spec": spec})


def is_refused(request, *arguments):
    try:
        request(*arguments)
    except RefusedError as error:
        return "ValidatingAdmissionPolicy" in str(error)
    return False


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("chart")) as api:
        api.install_chart()
        api.create("/api/v1/namespaces", {"metadata": {"name": "other"}})
        for node in "ab":
            api.create(NODES, {"metadata": {"name": node, "labels": {"pool": "x"}}})
            for component in ("plugin", "serving"):
                add_pod(api, f"{component}-{node}", node, f"npu-{component}")
        # Helm creates the policies last and in order, and the server takes a moment to load them.
        foreign = report("serving-b", "b", "uid")
        daemon = api.acting_as("npu-serving", "serving-a")
        wait_until(lambda: is_refused(daemon.create, REPORTS + DRY, foreign))
        yield api


@pytest.fixture(scope="module")
def plugin(api):
    return api.acting_as("npu-plugin", "plugin-a")


def report(pod, node, uid):
    fields = {"host": "127.0.0.1", "grpcPort": 1, "httpPort": 2, "healthy": True, "ready": True}
    kind = {"apiVersion": "stream.com/v1alpha1", "kind": "NPUModelReport"}
    fields |= {"podUid": uid, "node": node, "models": {}}
    return kind | {"metadata": {"name": pod}, "report": fields}


def test_a_plugin_labels_only_its_own_node(api, plugin):
    for value in ("4", "5", None):
        patch = {"metadata": {"labels": {"stream.com/npu.count": value}}}
        plugin.patch(f"{NODES}/a", patch)
        assert api.get(f"{NODES}/a")["metadata"]["labels"].get("stream.com/npu.count") == value
        assert is_refused(plugin.patch, f"{NODES}/b", patch)
    assert is_refused(api.acting_as("npu-plugin").patch, f"{NODES}/a", patch)


@pytest.mark.parametrize(
    "patch",
    [
        {"metadata": {"labels": {"pool": "y"}}},
        {"metadata": {"labels": {"pool": None}}},
        {"metadata": {"labels": None}},
        {"metadata": {"labels": {"stream.com/card-config": "big"}}},
        {"metadata": {"annotations": {"a": "b"}}},
        {"metadata": {"finalizers": ["example.org/a"]}},
        {"spec": {"unschedulable": True}},
        {"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}},
    ],
)
def test_a_plugin_changes_nothing_else_of_its_node(plugin, patch):
    assert is_refused(plugin.patch, f"{NODES}/a", patch)


def test_a_plugin_evicts_only_on_its_own_node(api, plugin):
    for node in "ab":
        add_pod(api, f"tenant-{node}", node)
    plugin.delete(f"{PODS}/tenant-a")
    assert is_refused(plugin.delete, f"{PODS}/tenant-b")
    assert [api.answers(f"{PODS}/tenant-{node}") for node in "ab"] == [False, True]


def test_a_plugin_posts_events_only_as_its_own_node(plugin):
    def event(host, kind, name):
        subject = {"kind": kind, "name": name} | ({"namespace": "default"} if kind == "Pod" else {})
        return {"metadata": {"name": "e"}, "source": {"host": host}, "involvedObject": subject}

    plugin.create(EVENTS + DRY, event("a", "Node", "a"))
    plugin.create(EVENTS + DRY, event("a", "Pod", "p"))
    assert is_refused(plugin.create, EVENTS + DRY, event("b", "Pod", "p"))
    assert is_refused(plugin.create, EVENTS + DRY, event("a", "Node", "b"))


def test_a_daemon_writes_only_its_own_report(api):
    uids = {node: api.get(f"{PODS}/serving-{node}")["metadata"]["uid"] for node in "ab"}
    a, b = (api.acting_as("npu-serving", f"serving-{node}") for node in "ab")
    b.create(REPORTS, report("serving-b", "b", uids["b"]))
    b.patch(f"{REPORTS}/serving-b", {"report": {"ready": False}})
    assert is_refused(a.patch, f"{REPORTS}/serving-b", {"report": {"host": "127.0.0.2"}})
    assert is_refused(a.create, REPORTS, report("serving-a", "b", uids["a"]))
    assert is_refused(a.create, REPORTS, report("serving-a", "a", uids["b"]))
    assert is_refused(a.create, REPORTS, report("another", "a", uids["a"]))


def test_the_controller_deletes_only_daemons(api):
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "uid": "uid"}
    for name in ("npu-serving", "npu-plugin"):
        add_pod(api, f"of-{name}", "a", ownerReferences=[owner | {"name": name}])
    controller = api.acting_as("npu-controller")
    controller.delete(f"{PODS}/of-npu-serving")
    assert is_refused(controller.delete, f"{PODS}/of-npu-plugin")
    assert is_refused(controller.delete, f"{PODS}/serving-b")


def test_an_npumodel_that_no_daemon_would_see_is_rejected(api):
    api.create(MODELS + DRY, MODEL)
    with pytest.raises(RefusedError, match="only the NPUModels of the namespace default"):
        api.create(MODELS.replace("default", "other"), MODEL)


def test_the_manuals_npumodels_are_valid(api):
    whole, part = (yaml.safe_load(x) for _, x in code_blocks("kubernetes/npumodels.md", "yaml"))
    for model in (whole, whole | part):
        created = api.create(MODELS + DRY, model)
        assert created["spec"].items() >= model["spec"].items()  # An unknown field is dropped.


@contextmanager
def controller(api):
    options = ["--daemonset=npu-serving", "--token-secret=npu-serving-tokens", "--metrics-port=0"]
    environment = os.environ | api.environment_of("npu-controller") | {"POD_NAMESPACE": "default"}
    with subprocess.Popen([STC, "controller", *options], env=environment) as process:
        try:
            yield
        finally:
            process.kill()


def token(api):
    return base64.b64decode(api.get(SECRET).get("data", {}).get("tokens", ""))


def test_the_token_is_made_once_and_outlasts_every_way_to_upgrade(api):
    def succeed(*command):
        result = api.run(*command)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with controller(api):
        wait_until(lambda: token(api))
    first = token(api)
    assert len(first) == 64
    rendered = api.folder / "rendered.yaml"
    rendered.write_text(succeed("helm", "template", "npu", CHART, "--no-hooks"))
    succeed("helm", "upgrade", "npu", CHART, "--set=serving.drainSeconds=9")
    succeed("kubectl", "apply", "--server-side", "--force-conflicts", "--filename", rendered)
    succeed("kubectl", "apply", "--filename", rendered)
    succeed("helm3", "upgrade", "npu", CHART)
    with controller(api):
        api.create(MODELS, MODEL)
        wait_until(lambda: "status" in api.get(f"{MODELS}/m"))
        assert token(api) == first
        api.patch(SECRET, {"data": {"tokens": None}})
        wait_until(lambda: token(api) not in (first, b""))


def test_after_an_uninstall_no_model_says_that_it_is_ready(api):
    api.create(MODELS, MODEL | {"metadata": {"name": "kept"}})
    ready = {"type": "Ready", "status": "True", "reason": "Ready"}
    served = {"readyNodes": 2, "desiredNodes": 2, "failures": [], "conditions": [ready]}
    api.patch(f"{MODELS}/kept/status", {"status": served})
    command = [STC, "controller", "--daemonset=npu-serving", "--uninstalled"]
    environment = os.environ | api.environment_of("npu-controller") | {"POD_NAMESPACE": "default"}
    subprocess.run(command, env=environment, check=True)
    status = api.get(f"{MODELS}/kept")["status"]
    (condition,) = status.pop("conditions")
    assert (condition["status"], condition["reason"]) == ("False", "Uninstalled")
    assert status == {"observedGeneration": 1, "readyNodes": 0, "desiredNodes": 0}
