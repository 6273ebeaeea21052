"""The chart with the DRA driver. tests/e2e/test_dra.py runs it."""

import msgspec
import pytest
import yaml

from deviceplugin.config import Config
from deviceplugin.kubelet.sockets import REGISTRY_DIR
from tests.support.chart import pod_specs, render
from tests.support.commands import CommandError
from tests.support.control_plane import RefusedError, control_plane
from tests.support.daemons import wait_until
from tests.support.paths import CHART, EXAMPLES

ON = {"dra": {"enabled": True}}
SERVING = ON | {"serving": {"devices": {"mode": "dra"}}}


def config(manifests, name="npu-plugin"):
    text = manifests["ConfigMap", name]["data"]["plugin.yaml"]
    return msgspec.convert(yaml.safe_load(text), Config)


def modes(*arguments):
    return [group.mode for group in config(*arguments).group_of_each_card()]


def named(manifests, wanted):
    return [name for kind, name in manifests if kind == wanted]


def test_by_default_there_is_no_trace_of_dra():
    manifests = render({})
    assert not config(manifests).uses_dra
    assert not any(each["apiVersion"] == "resource.k8s.io/v1" for each in manifests.values())
    assert not any("cdi" in each["name"] for each in pod_specs(manifests)["npu-plugin"]["volumes"])


def test_enabling_it_adds_cards_after_the_others_and_leaves_the_daemon_alone():
    before, after = render({}), render(ON)
    assert modes(after) == [*modes(before), "dra", "dra"]
    assert after["DaemonSet", "npu-serving"] == before["DaemonSet", "npu-serving"]
    assert config(after).dra.split_cards is None


def test_the_exporter_sees_the_drivers_socket_where_a_plugin_has_no_other():
    def mounts(values):
        exporter = pod_specs(render(values))["npu-exporter"]
        paths = {x["name"]: x["mountPath"] for x in exporter["containers"][0]["volumeMounts"]}
        return [paths[each["name"]] for each in exporter["volumes"]]

    only = {"plugin": {"configs": {"own": {"cards": [{"count": 1, "mode": "dra"}]}}}}
    assert mounts(ON | only) == [*mounts(ON), str(REGISTRY_DIR)]


def test_the_examples_name_the_classes_that_the_chart_ships():
    documents = (x for path in EXAMPLES.glob("dra-*") for x in yaml.safe_load_all(path.read_text()))
    templates = [each for each in documents if each["kind"] == "ResourceClaimTemplate"]
    requests = [
        x["exactly"] for each in templates for x in each["spec"]["spec"]["devices"]["requests"]
    ]
    assert {each["deviceClassName"] for each in requests} == set(named(render(ON), "DeviceClass"))


def test_a_configuration_with_a_group_of_its_own_gets_no_more():
    own = {"cards": [{"count": 1, "mode": "dra"}, {"count": 1, "mode": "whole"}]}
    settings = {"enabled": True, "cards": 3, "splitCards": 0}
    manifests = render({"dra": settings, "plugin": {"configs": {"own": own}}})
    assert modes(manifests).count("dra") == 3
    assert modes(manifests, "npu-plugin-own") == ["dra", "whole"]
    assert config(manifests, "npu-plugin-own").dra.split_cards == 0


def test_the_daemon_claims_reserved_cards_beside_the_users():
    one = render(SERVING)
    two = render(ON | {"serving": {"devices": {"mode": "dra", "count": 2}}})
    assert (modes(two).count("dra"), config(two).dra.reserved_cards) == (4, 2)
    daemon = pod_specs(two)["npu-serving"]
    assert daemon["nodeSelector"] == {"stream.com/npu-dra.offered": "true"}
    resources = daemon["containers"][0]["resources"]
    assert (resources["claims"], list(resources["limits"])) == ([{"name": "npu"}], ["memory"])
    # A template is immutable, so an upgrade could not change the count under the same name.
    template = daemon["resourceClaims"][0]["resourceClaimTemplateName"]
    assert template in named(two, "ResourceClaimTemplate")
    assert template not in named(one, "ResourceClaimTemplate")
    plugin = pod_specs(two)["npu-plugin"]
    assert plugin["terminationGracePeriodSeconds"] > daemon["terminationGracePeriodSeconds"]


def test_helm_test_asks_only_for_devices_that_can_be_had():
    def tests(count):
        values = SERVING | {"plugin": {"cards": [{"count": count, "mode": "dra"}]}}
        return set(named(render(values), "Pod"))

    assert tests(1) == {"npu-test-client"}
    assert tests(2) == {"npu-test-client", "npu-test-dra"}


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"plugin": {"cards": [{"count": 1, "mode": "dra"}]}}, "plugin.cards .* set dra.enabled"),
        (
            {"plugin": {"configs": {"new": {"cards": [{"count": 1, "mode": "dra"}]}}}},
            "plugin.configs.new.cards .* set dra.enabled",
        ),
        ({"serving": {"devices": {"mode": "dra"}}}, "serving.devices.mode .* set dra.enabled"),
        ({"dra": {"enabled": True, "cards": 61}}, "at most 64 cards"),
        ({"dra": {"splitCards": "some"}}, "splitCards"),
        (ON | {"resourcePrefix": "a" * 60}, "at most 59 characters"),
    ],
)
def test_bad_values_are_refused_by_name(values, reason):
    with pytest.raises(CommandError, match=reason):
        render(values)


@pytest.mark.slow
def test_a_real_server_keeps_the_daemons_class_private_and_claimed_cards_their_driver(tmp_path):
    def claim(namespace, request):
        path = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"
        spec = {"devices": {"requests": [{"name": "npu", **request}]}}
        created = api.create(path, {"metadata": {"generateName": "claim-"}, "spec": spec})
        return f"{path}/{created['metadata']['name']}"

    def is_refused(request):
        try:
            claim("kube-public", request)
        except RefusedError as error:
            return "is for the chart's daemon" in str(error)
        return False

    daemons, users = ({"deviceClassName": f"{x}.stream.com"} for x in ("npu-serving", "npu"))
    with control_plane(tmp_path) as api:
        helm = "helm", "upgrade", "--install", "npu", CHART, "--no-hooks"
        result = api.run(*helm, "--set=dra.enabled=true,serving.devices.mode=dra")
        assert result.returncode == 0, result.stderr
        wait_until(lambda: is_refused({"exactly": daemons}))
        assert is_refused({"firstAvailable": [users | {"name": "a"}, daemons | {"name": "b"}]})
        claim("default", {"exactly": daemons})

        path = claim("kube-public", {"exactly": users})
        result = {"request": "npu", "driver": "npu.stream.com", "pool": "node", "device": "card-4"}
        api.patch(f"{path}/status", {"status": {"allocation": {"devices": {"results": [result]}}}})
        assert "could not end without the driver" in api.run(*helm, "--reset-values").stderr
        api.delete(path)
        assert api.run(*helm, "--reset-values").returncode == 0
