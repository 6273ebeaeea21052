"""The chart in clusters with rules of their own."""

import pytest
import yaml

from tests.support.chart import pod_specs, pods, render

COMPONENTS = ("plugin", "exporter", "controller", "serving")
CLUSTER_WIDE = ("Cluster", "CustomResourceDefinition", "PriorityClass", "ValidatingAdmission")
EVERYTHING = {
    "serving": {"networkPolicy": {"enabled": True}},
    "monitoring": {"serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}},
}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def test_every_object_names_its_namespace_if_it_has_one():
    for (kind, name), each in render(EVERYTHING, "npu", "--namespace=123").items():
        expected = None if kind.startswith(CLUSTER_WIDE) else "123"
        assert each["metadata"].get("namespace") == expected, (kind, name)


@pytest.mark.parametrize("release", ["n" * 53, "n" * 44 + "-" + "n" * 8])
def test_the_longest_release_name_gives_valid_and_distinct_names(release):
    manifests = render(EVERYTHING, release)
    assert len(manifests) == len(render(EVERYTHING))
    assert max(len(name) for _, name in manifests) == 63
    assert not any("--" in name for _, name in manifests)
    for spec in pod_specs(manifests).values():
        assert ("ServiceAccount", spec.get("serviceAccountName")) in manifests or (
            not spec["automountServiceAccountToken"]
        )


@pytest.mark.parametrize("component", COMPONENTS)
def test_each_component_takes_more_of_everything(component):
    variable, mount = {"name": "A", "value": "1"}, {"name": "models", "mountPath": "/models"}
    volume, selinux = {"name": "models", "emptyDir": {}}, {"seLinuxOptions": {"type": "spc_t"}}
    settings = {
        "extraArgs": ["--log-level", "true"],
        "extraEnv": [variable],
        "extraVolumes": [volume],
        "extraVolumeMounts": [mount],
        "podAnnotations": {"a/b": "1"},
        "podSecurityContext": selinux,
        "securityContext": {"runAsUser": None, "readOnlyRootFilesystem": False},
    }
    pod = pods(render({component: settings}))[f"npu-{component}"]
    (container,) = pod["spec"]["containers"]
    flags = container["args"][: (container["args"] + ["--"]).index("--")]
    assert flags[-2:] == ["--log-level", "true"]
    assert variable in container["env"]
    assert volume in pod["spec"]["volumes"]
    assert mount in container["volumeMounts"]
    assert pod["metadata"]["annotations"]["a/b"] == "1"
    assert pod["spec"]["securityContext"] == selinux
    assert "runAsUser" not in container["securityContext"]
    assert container["securityContext"]["readOnlyRootFilesystem"] is False
    assert container["securityContext"]["capabilities"]["drop"] == ["ALL"]


def test_a_quota_covers_the_system_classes_in_use():
    (scope,) = render({})["ResourceQuota", "npu-critical-pods"]["spec"]["scopeSelector"][
        "matchExpressions"
    ]
    assert scope["values"] == ["system-node-critical"]
    manifests = render({"priorityClassName": "", "serving": {"priorityClassName": "mine"}})
    assert not {kind for kind, _ in manifests} & {"ResourceQuota", "PriorityClass"}
    assert pod_specs(manifests)["npu-serving"]["priorityClassName"] == "mine"


def test_each_card_configuration_has_its_own_nodes_within_the_affinity():
    zones = [{"key": "zone", "operator": "In", "values": [name]} for name in "ab"]
    terms = {"nodeSelectorTerms": [{"matchExpressions": [zone]} for zone in zones]}
    cards = [{"count": 8, "mode": "cluster"}]
    configs = {"big": {"cards": cards}, "1": {"health": {"holdSeconds": 0}}}
    plugin = {"configs": configs, "health": {"holdSeconds": 9, "eccThreshold": 3}}
    manifests = render({"affinity": {"nodeAffinity": {REQUIRED: terms}}, "plugin": plugin})

    def config(name):
        return yaml.safe_load(manifests["ConfigMap", name]["data"]["plugin.yaml"])

    assert config("npu-plugin-big") == config("npu-plugin") | {"cards": cards}
    assert config("npu-plugin-1")["health"] == {"holdSeconds": 0, "eccThreshold": 3}
    for name, operator, values in (
        ("npu-plugin", "NotIn", ["1", "big"]),
        ("npu-plugin-big", "In", ["big"]),
        ("npu-plugin-1", "In", ["1"]),
    ):
        rule = {"key": "stream.com/card-config", "operator": operator, "values": values}
        found = pod_specs(manifests)[name]["affinity"]["nodeAffinity"][REQUIRED]
        assert found == {"nodeSelectorTerms": [{"matchExpressions": [x, rule]} for x in zones]}


def test_the_controller_restarts_with_the_daemons():
    def annotations(values):
        return pods(render(values))["npu-controller"]["metadata"]["annotations"]

    assert annotations({}) == annotations({"plugin": {"placement": "spread"}})
    assert annotations({}) != annotations({"serving": {"models": ["/other.onnx"]}})
