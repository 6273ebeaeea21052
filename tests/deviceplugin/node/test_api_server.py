"""Node labels, events and `stc unlabel`, as real processes against a mock API server."""

import time

import pytest

from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import create_cards
from tests.support.daemons import only_error, stc, wait_until
from tests.support.plugins import final_log, stc_plugin

pytestmark = pytest.mark.slow

OTHERS = {"kubernetes.io/os": "linux", "stream.com/rack": "7"}
OURS = {
    "stream.com/npu.product": "STCP920",
    "stream.com/npu.count": "2",
    "stream.com/npu.memory-mib": "16384",
    "stream.com/npu.offered": "true",
}
PATCH = ("PATCH", "/api/v1/nodes/node-1")
POST = ("POST", "/api/v1/namespaces/default/events")


@pytest.fixture(autouse=True)
def node(api):
    api.labels["node-1"] = dict(OTHERS)


def break_card(state_dir, card):
    create_cards(state_dir, 2)
    inject(state_dir, Kind.LOST, card, time.time_ns())


def test_labels_replace_stale_ones_and_outlive_the_plugin(api, reporting):
    api.labels["node-1"] |= {"stream.com/npu-shared.offered": "true", "stream.com/npu.count": "9"}
    with reporting() as process:
        wait_until(lambda: api.labels["node-1"] == OTHERS | OURS)
        process.terminate()
        final_log(process)
    assert api.requests == [PATCH]


def test_a_card_that_fails_and_recovers_makes_one_event_each_time(tmp_path, api, reporting):
    config = tmp_path / "config.yaml"
    config.write_text("{resourcePrefix: a.example, cards: [{mode: shared, replicas: 8}]}")
    with reporting("--config", config):
        wait_until(lambda: "a.example/npu-shared.offered" in api.labels["node-1"])
        inject(tmp_path, Kind.ECC_UNCORRECTABLE, ClusterId(0, 2), time.time_ns())
        wait_until(lambda: api.events)
        reset_card(tmp_path, 0)
        wait_until(lambda: len(api.events) == 2)
    failed, recovered = api.events
    assert (failed["type"], failed["reason"]) == ("Warning", "NPUUnhealthy")
    assert failed["message"].startswith(
        "card-0-share-0 to card-0-share-7 are unhealthy: an uncorrectable ECC error"
    )
    assert failed["involvedObject"].items() >= {"kind": "Node", "name": "node-1"}.items()
    assert (recovered["type"], recovered["reason"]) == ("Normal", "NPUHealthy")
    assert recovered["message"] == "card-0-share-0 to card-0-share-7 are healthy again"


def test_what_an_outage_held_back_is_sent_later_and_logged_once(tmp_path, api, reporting):
    api.failures = {"PATCH": 503, "POST": 503}
    break_card(tmp_path, 1)
    with reporting() as process:
        wait_until(lambda: api.requests.count(POST) >= 2)
        api.failures = {}
        wait_until(lambda: api.events and api.labels["node-1"] == OTHERS | OURS)
        process.terminate()
        assert final_log(process).count("cannot label node") == 1
    (event,) = api.events
    assert event["message"] == "card-1 is unhealthy: the card fell off the bus"


def test_neither_forbidden_labels_nor_a_refused_event_hold_up_events(tmp_path, api, reporting):
    api.failures = {"PATCH": 403, "POST": 422}
    break_card(tmp_path, 0)
    with reporting():
        wait_until(lambda: POST in api.requests)
        del api.failures["POST"]
        break_card(tmp_path, 1)
        wait_until(lambda: api.events)
    assert api.events[0]["message"].startswith("card-1 ")


def test_a_hung_api_server_holds_up_neither_the_kubelet_nor_an_exit(
    tmp_path, kubelet, api, reporting
):
    api.answering.clear()
    with reporting() as process:
        wait_until(lambda: api.requests)
        connection = kubelet.next_registration()
        break_card(tmp_path, 1)
        connection.wait_for_unhealthy("card-1")
        assert connection.allocate(["card-0"])
        process.terminate()
        assert process.wait() == 0


def test_the_plugin_works_without_credentials_and_says_so(tmp_path, kubelet, reporting):
    (tmp_path / "kubeconfig").write_text("[")
    with reporting() as process:
        assert kubelet.next_registration().allocate(["card-0"])
        assert any("no usable kubeconfig" in line for line in process.stderr)


def test_without_a_node_name_the_api_server_is_left_alone(tmp_path, kubelet, api):
    break_card(tmp_path, 1)
    with stc_plugin(tmp_path, kubelet.folder, **api.environ) as process:
        kubelet.next_registration().wait_for_unhealthy("card-1")
        process.terminate()
        final_log(process)
    assert api.requests == []


def test_unlabel_removes_our_labels_from_every_node_and_no_others(api):
    foreign = {"a.example/npu.count": "1"}
    api.labels = {"bare": {}, "left": OURS, "node-1": OTHERS | OURS, "node-2": foreign | OURS}
    api.failures = {"/api/v1/nodes/left": 404}
    api.throttled = {"/api/v1/nodes", "/api/v1/nodes/node-2"}
    result = stc("unlabel", env=api.environ)
    assert (result.returncode, result.stdout) == (0, "unlabelled node-1\nunlabelled node-2\n")
    assert (api.labels["node-1"], api.labels["node-2"]) == (OTHERS, foreign)
    stc("unlabel", "--resource-prefix", "a.example", env=api.environ, check=True)
    assert api.labels["node-2"] == {}


def test_unlabel_goes_on_past_a_node_that_fails_and_then_names_it(api):
    api.labels = {"node-1": OURS, "node-2": OURS}
    api.failures = {"/api/v1/nodes/node-1": 403}
    result = stc("unlabel", env=api.environ)
    assert result.returncode == 1
    assert result.stderr.startswith('error: cannot label node "node-1": ')
    assert result.stderr.endswith("403 Forbidden; check its RBAC role\n")
    assert api.labels["node-2"] == {}


def test_unlabel_refuses_a_bad_prefix(api):
    assert "--resource-prefix" in only_error(
        stc("unlabel", "--resource-prefix", "a/b", env=api.environ)
    )
