"""From nodes, pods and reports to a status, and the pace of what the controller does."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from serving.k8s.controller.controller import Controller
from serving.k8s.controller.fleet import DaemonSet, Node, Pod, daemon_nodes
from serving.k8s.controller.rate_limits import ReplacementLimiter, StatusLimiter
from serving.k8s.controller.status import Summary
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import ModelState, Phase, Report
from tests.support.paths import REPOSITORY

NOW, LATER = (datetime(2030, 1, day, tzinfo=UTC) for day in (1, 2))
MODEL = NpuModel("m", "uid", 2, {}, {}, unplaced=False)
DAEMON_SET = DaemonSet("ours", {"cards": "yes"}, ({"key": "npu", "operator": "Exists"},))
LOADED = ModelState("uid", 2, Phase.READY, 2)
FAILED = ModelState("uid", 2, Phase.FAILED, 1, "x" * 400)


def node(name, **changes):
    return replace(Node(name, {"cards": "yes"}, (), ready=True), **changes)


def pod(name, **changes):
    return replace(Pod(name, name, "ours", name, ready=True, terminating=False), **changes)


def report(name, state=LOADED, healthy=True):
    return Report(name, name, "127.0.0.1", 1, 2, healthy, healthy, {"m": state})


def status(nodes, pods, reports, previous=None, now=NOW):
    return Summary.of(MODEL, daemon_nodes(DAEMON_SET, nodes, pods, reports)).status(
        previous or {}, now
    )


def status_of(states, **options):
    names = [str(number) for number in range(len(states))]
    return status(map(node, names), map(pod, names), map(report, names, states), **options)


@pytest.mark.parametrize(
    ("pods", "reports", "reason"),
    [
        ([pod("a")], [report("a")], "Ready"),
        ([], [report("a")], "NoDaemon"),
        ([pod("a", terminating=True)], [report("a")], "NoDaemon"),
        ([pod("a", owner_uid="theirs")], [report("a")], "NoDaemon"),
        ([pod("a", uid="new")], [report("a")], "DaemonNotReady"),
        ([pod("a", ready=False)], [report("a")], "DaemonNotReady"),
        ([pod("a")], [report("a", healthy=False)], "NoHealthyCluster"),
        ([pod("a")], [report("a", ModelState("uid", 1, Phase.READY, 1))], "Loading"),
        ([pod("a")], [report("a", ModelState("deleted", 2, Phase.READY, 2))], "Loading"),
        ([pod("a")], [report("a", FAILED)], "LoadFailed"),
        ([pod("b", node="a"), pod("a")], [report("a")], "Ready"),
    ],
)
def test_only_a_live_daemon_with_this_generation_counts(pods, reports, reason):
    found = status([node("a")], pods, reports)
    assert found["conditions"][0]["reason"] == reason
    assert (found["readyNodes"], found["desiredNodes"]) == (reason == "Ready", 1)


@pytest.mark.parametrize(
    ("changes", "desired"),
    [
        ({"ready": False}, 0),
        ({"labels": {}}, 0),
        ({"taints": ({"key": "other", "effect": "NoSchedule"},)}, 0),
        ({"taints": ({"key": "npu", "value": "1", "effect": "NoSchedule"},)}, 1),
    ],
)
def test_a_node_is_desired_if_the_daemon_should_run_on_it(changes, desired):
    assert status([node("a", **changes)], [], [])["desiredNodes"] == desired


def term(key, operator, *values, kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("terms", "is_wanted"),
    [
        ([term("size", "In", "2", "4")], True),
        ([term("size", "NotIn", "4")], False),
        ([term("zone", "NotIn", "a")], True),
        ([term("zone", "Exists"), term("size", "Gt", "3")], True),
        ([term("size", "DoesNotExist"), term("size", "Lt", "4"), term("cards", "Gt", "0")], False),
        ([term("size", "Exists") | term("metadata.name", "In", "b", kind="matchFields")], False),
        ([{}], False),
    ],
)
def test_a_node_between_two_daemons_stays_desired_if_it_matches_the_affinity(terms, is_wanted):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    template = {"spec": {"affinity": {"nodeAffinity": required}}}
    daemon_set = DaemonSet.read({"metadata": {"uid": "ours"}, "spec": {"template": template}})
    assert daemon_set.wants(node("a", labels={"size": "4", "cards": "yes"})) == is_wanted


@given(st.lists(st.sampled_from([LOADED, FAILED]), max_size=40))
def test_a_status_is_small_right_and_steady(states):
    found = status_of(states)
    assert (found["readyNodes"], found["desiredNodes"]) == (states.count(LOADED), len(states))
    assert (found["conditions"][0]["status"] == "True") == (set(states) == {LOADED})
    assert len(json.dumps(found)) < 2500
    assert status_of(states, previous=found, now=LATER) == found


def test_that_a_model_was_served_is_written_at_once_and_outlasts_its_daemons():
    never = status_of(
        [ModelState("uid", 2, Phase.FAILED), ModelState("deleted", 1, Phase.READY, 1)]
    )
    assert "firstServedTime" not in never
    served = status_of([FAILED], previous=never)  # An older generation counts.
    (limiter := StatusLimiter()).note_write("m", 0)
    assert limiter.due({"m": (never, served)}, nodes=1000, now_s=1) == ["m"]
    assert status([], [], [], served, LATER)["firstServedTime"] == "2030-01-01T00:00:00Z"


def test_in_a_large_cluster_a_count_waits_but_a_verdict_does_not():
    limiter = StatusLimiter()
    old = status_of([FAILED, FAILED])
    changes = {"count": (old, status_of([FAILED, LOADED])), "verdict": (old, status_of([LOADED]))}
    for name in changes:
        limiter.note_write(name, 0)
    assert limiter.due(changes, nodes=1000, now_s=0.5) == []
    assert limiter.due(changes, nodes=1000, now_s=99) == ["verdict"]
    assert limiter.due(changes, nodes=1000, now_s=100) == ["count", "verdict"]


def test_a_rollouts_status_writes_have_one_bound_whatever_the_nodes():
    ready = status_of([LOADED])
    short = status([node("a")], [], [], previous=ready)

    def writes(nodes):
        limiter, stored, count = StatusLimiter(), ready, 0
        for now_s in range(30 * nodes):  # Each node is away for 25 s, and the next goes 5 s later.
            wanted = short if now_s % 30 < 25 else ready
            if wanted != stored and limiter.due({"m": (stored, wanted)}, nodes, now_s):
                limiter.note_write("m", now_s)
                stored, count = wanted, count + 1
        return count

    # 30 s for each node, and a write at most every 0.1 s for each node.
    assert all(0 < writes(nodes) <= 300 for nodes in (300, 3000))


def test_replacements_wait_are_spaced_and_slow_down_where_they_do_not_help():
    limiter, replaced = ReplacementLimiter(after_s=60), []
    unhealthy = daemon_nodes(
        DAEMON_SET, map(node, "ab"), map(pod, "ab"), [report(x, healthy=False) for x in "ab"]
    )
    for now_s in range(425):
        if due := limiter.due(unhealthy, now_s):
            limiter.note_attempt(due, now_s)
            replaced.append((due.name, now_s))
    assert replaced == [("a", 60), ("b", 70), ("a", 180), ("b", 190), ("a", 420)]


def test_a_recovery_starts_the_time_again():
    limiter = ReplacementLimiter(after_s=60)
    for now_s, healthy in ((0, False), (50, True), (55, False), (110, False)):
        now = daemon_nodes(DAEMON_SET, [node("a")], [pod("a")], [report("a", healthy=healthy)])
        assert limiter.due(now, now_s) is None
    assert limiter.due(now, 115) == pod("a")


def test_the_manual_lists_the_controllers_metrics():
    Controller(None, "default", "npu-serving", 60, registry := CollectorRegistry())
    names = {x.name + ("_total" if x.type == "counter" else "") for x in registry.collect()}
    rows = (REPOSITORY / "docs/reference/metrics.md").read_text().splitlines()
    assert names == {row.split("`")[1] for row in rows if row.startswith("| `stc_controller_")}
