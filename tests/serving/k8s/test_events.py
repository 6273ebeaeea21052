"""What the controller tells users beside a status: Events, and its own readiness."""

import pytest

from serving.k8s.controller.events import ModelEvents
from serving.k8s.controller.rollout import has_updated_pod_available
from serving.k8s.npu_model import NpuModel


def status(generation, reason):
    condition = {"type": "Ready", "reason": reason, "message": "" if reason == "Ready" else "why"}
    return {"observedGeneration": generation, "readyNodes": 2, "conditions": [condition]}


def events_of(first, *changes):
    model = NpuModel.read({"metadata": {"name": "m", "uid": "u", "generation": 1}, "spec": {}})
    events, statuses = ModelEvents("npu"), [first, *(status(*each) for each in changes)]
    found = (events.of_change(model, *statuses[n : n + 2]) for n in range(len(changes)))
    return [(each["type"], each["reason"], each["message"]) for each in found if each]


def test_each_generation_and_each_new_outcome_is_an_event():
    changes = [(1, "Loading"), (1, "Ready"), (2, "LoadFailed"), (2, "LoadFailed"), (2, "Ready")]
    assert events_of({}, *changes) == [
        ("Normal", "Loading", "generation 1: why"),
        ("Normal", "Ready", "generation 1: served on 2 node(s)"),
        ("Warning", "LoadFailed", "generation 2: why"),
        ("Normal", "Ready", "generation 2: served on 2 node(s)"),
    ]


def test_a_rollout_is_no_event():
    one_node = [(1, reason) for reason in ("NoDaemon", "DaemonNotReady", "Loading", "Ready")]
    assert events_of(status(1, "Ready"), *one_node * 3) == []


@pytest.mark.parametrize(
    ("observed", "scheduled", "updated", "available", "expected"),
    [
        (2, 0, 0, 0, False),  # No node has its labels yet.
        (2, 1, 1, 0, False),
        (2, 1, 1, 1, True),
        (1, 2, 2, 2, False),  # The counts are of the last revision.
        (2, 3, 1, 2, False),  # The new pod crashes, and the old ones serve.
        (2, 3, 1, 3, True),
        (2, 3, 3, 1, True),
    ],
)
def test_the_controller_is_ready_when_a_new_daemon_is(
    observed, scheduled, updated, available, expected
):
    counts = {"updatedNumberScheduled": updated, "numberAvailable": available}
    found = {"observedGeneration": observed, "currentNumberScheduled": scheduled}
    found |= {name: count for name, count in counts.items() if count}  # The server omits zeros.
    assert has_updated_pod_available({"metadata": {"generation": 2}, "status": found}) is expected
