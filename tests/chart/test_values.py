"""The chart as helm renders it."""

import json
import re
import tomllib

import pytest
import yaml

from deviceplugin.config import load_config
from deviceplugin.resources import MAX_CARDS
from tests.support.chart import pod_specs, render
from tests.support.commands import CommandError, installed, run
from tests.support.paths import CHART, EXAMPLES, REPOSITORY


def documented_values(schema, values, prefix=""):
    """The name and default of each value. One with no defaults below it is described as a whole."""
    for key, value in values.items():
        if "properties" in schema["properties"][key] and value:
            yield from documented_values(schema["properties"][key], value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
    assert schema["properties"].keys() - {"global"} == values.keys()


def test_helm_finds_no_fault():
    assert "0 chart(s) failed" in run(installed("helm"), "lint", "--strict", CHART)


def test_the_manual_lists_every_value_with_its_default():
    schema = json.loads((CHART / "values.schema.json").read_text())
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    manual = (REPOSITORY / "docs/reference/values.md").read_text()
    rows = re.findall(r"^\| `(.+?)` \| `(.+?)` \|", manual, re.MULTILINE)
    listed = {name: yaml.safe_load(default) for name, default in rows}
    assert listed == dict(documented_values(schema, values))


def test_the_chart_and_the_examples_name_this_version_of_the_image():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    images = {spec["containers"][0]["image"] for spec in pod_specs(render({})).values()}
    for path in EXAMPLES.iterdir():
        images.update(re.findall(r"image: (\S+)$", path.read_text(), re.MULTILINE))
    assert images == {f"localhost/stream-npu:{version}"}


def test_nothing_is_privileged_and_only_what_writes_to_the_host_is_root():
    contexts = {
        (name, container["name"]): container["securityContext"]
        for name, spec in pod_specs(render({})).items()
        for container in spec.get("initContainers", []) + spec["containers"]
    }
    assert ("npu-controller", "controller") in contexts
    assert contexts["npu-plugin", "plugin"]["capabilities"].pop("add") == ["DAC_OVERRIDE", "FOWNER"]
    for context in contexts.values():
        assert context["capabilities"] == {"drop": ["ALL"]}
        assert context["readOnlyRootFilesystem"]
        assert not context["allowPrivilegeEscalation"]
        assert "privileged" not in context
    as_root = {name for name, context in contexts.items() if not context["runAsNonRoot"]}
    assert as_root == {
        ("npu-plugin", "plugin"),
        ("npu-exporter", "exporter"),
        ("npu-serving", "cache"),
    }


def test_the_plugin_takes_the_largest_configuration_that_the_chart_does(tmp_path):
    cards = [{"count": MAX_CARDS, "mode": "cluster"}]
    health = {"eccThreshold": 2**31 - 1, "holdSeconds": 1e-7}
    devices = {"count": 4 * MAX_CARDS, "mode": "cluster"}
    values = {"plugin": {"cards": cards, "health": health}, "serving": {"devices": devices}}
    text = render(values)["ConfigMap", "npu-plugin"]["data"]["plugin.yaml"]
    (tmp_path / "plugin.yaml").write_text(text)
    config = load_config(tmp_path / "plugin.yaml")
    assert len(config.group_of_each_card()) == MAX_CARDS
    assert (config.health.ecc_threshold, config.health.hold_seconds) == (2**31 - 1, 1e-7)


def test_the_exporter_and_the_daemon_can_be_left_out():
    off = {"enabled": False}
    manifests = render({"exporter": off, "serving": off, "monitoring": {"dashboards": off}})
    assert pod_specs(manifests).keys() == {"npu-plugin", "npu-unlabel", "npu-unserve", "npu-test"}
    assert manifests["Job", "npu-unserve"]["metadata"]["annotations"]["helm.sh/hook"] == (
        "post-upgrade"
    )


def test_npumodels_can_be_the_only_models_and_come_from_private_sources():
    authority = "-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n"
    sources = {"allowedSources": ["hf://a"], "credentialsSecret": "keys"}
    values = {"npuModels": sources | {"certificateAuthority": authority}, "serving": {"models": []}}
    (daemon,) = pod_specs(render(values))["npu-serving"]["containers"]
    assert {"--kubernetes", "--allow-source=hf://a"} <= set(daemon["args"])
    assert {"name": "STC_SOURCE_AUTHORITY", "value": authority} in daemon["env"]
    assert "envFrom" not in daemon


@pytest.mark.parametrize(("affinity", "is_kept"), [("None", True), ("ClientIP", False)])
def test_without_session_affinity_a_sequence_is_kept_to_its_connection(affinity, is_kept):
    manifests = render({"serving": {"sessionAffinity": affinity}})
    (daemon,) = pod_specs(manifests)["npu-serving"]["containers"]
    assert ("--sequences-per-connection" in daemon["args"]) == is_kept


def test_without_npumodels_the_daemon_has_no_rights_and_the_controller_only_makes_the_token():
    manifests = render({"npuModels": {"enabled": False}})
    assert not any(kind == "CustomResourceDefinition" for kind, _ in manifests)
    assert not any("Role" in kind for kind, name in manifests if name == "npu-serving")
    assert not pod_specs(manifests)["npu-serving"]["automountServiceAccountToken"]
    assert ("ClusterRole", "npu-controller") not in manifests
    rules = manifests["Role", "npu-controller"]["rules"]
    assert [rule["resources"] for rule in rules] == [["daemonsets"], ["secrets"]]


@pytest.mark.parametrize("text", ["true", "1e3", "--help", "a: b, #c\n- {{ 'd' }} \"e\""])
def test_values_stay_text(text):
    values = {
        "image": {"tag": text},
        "nodeSelector": {"pool": text},
        "priorityClassName": text,
        "serving": {"models": [text]},
    }
    specs = pod_specs(render(values))
    assert specs["npu-plugin"]["priorityClassName"] == text
    assert specs["npu-serving"]["nodeSelector"] == {"pool": text, "stream.com/npu.offered": "true"}
    (daemon,) = specs["npu-serving"]["containers"]
    assert daemon["image"] == f"localhost/stream-npu:{text}"
    assert daemon["args"][-2:] == ["--", text]


def test_the_kubelet_expands_no_variable_in_a_value():
    specs = pod_specs(render({"stateDir": "/$(HOME), #", "serving": {"models": ["$(HOME)"]}}))
    (plugin,) = specs["npu-plugin"]["containers"]
    assert {"name": "STC_STATE_DIR", "value": "/$$(HOME), #"} in plugin["env"]
    assert {"name": "cards", "mountPath": "/$(HOME), #"} in plugin["volumeMounts"]
    assert specs["npu-serving"]["containers"][0]["args"][-1] == "$$(HOME)"


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ({"sevring": {}}, "sevring"),
        ({"resourcePrefix": "Stream/com"}, "resourcePrefix"),
        ({"stateDir": "cards"}, "stateDir"),
        ({"plugin": {"cards": [{"count": 1, "mode": "half"}]}}, "mode"),
        ({"plugin": {"cards": [{"count": 1, "mode": "whole", "replicas": 2}]}}, "mode"),
        ({"plugin": {"health": {"holdSeconds": -1}}}, "holdSeconds"),
        ({"plugin": {"health": {"eccThreshold": 2**31}}}, "eccThreshold"),
        ({"plugin": {"cards": [{"count": 1, "mode": "shared"}]}}, "serving.devices.mode"),
        ({"plugin": {"cards": [{"count": 33, "mode": "whole"}] * 2}}, f"most {MAX_CARDS} cards"),
        ({"serving": {"devices": {"count": 3}}}, "count is 3, .* only 2 devices"),
        ({"serving": {"devices": {"count": 5, "mode": "shared"}}}, "only 4 devices"),
        ({"serving": {"models": []}, "npuModels": {"enabled": False}}, "models"),
        ({"npuModels": {"allowedSources": ["files.example"]}}, "allowedSources"),
        ({"serving": {"allowAnonymous": True, "tokenSecret": "a"}}, "not both"),
        ({"serving": {"extraArgs": "--triton-metrics"}}, "extraArgs"),
        ({"serving": {"cache": {"hostPath": "cache"}}}, "hostPath"),
        ({"plugin": {"configs": {"Big": {}}}}, "Big"),
        ({"plugin": {"configs": {"big": {"cards": [{"count": 33, "mode": "whole"}] * 2}}}}, "big"),
        ({"plugin": {"configs": None}}, "--reset-then-reuse-values"),
    ],
)
def test_bad_values_are_refused_by_name(values, field):
    with pytest.raises(CommandError, match=field):
        render(values)
