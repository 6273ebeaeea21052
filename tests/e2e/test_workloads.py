"""What pods get when they ask for a card, and when they do not."""

import pytest

from tests.e2e.examples import (
    RIGHT_ANSWERS,
    apply_example,
    call_service,
    card_of,
    npc_clusters_in,
    start_variant_of_job,
)
from tests.e2e.kubectl import TIMEOUT_S, Pod, wait_for
from tests.e2e.release import ALL_DEVICES, CLUSTER_CARD, SHARED_CARD, Node
from tests.support.commands import CommandError


def test_nodes_advertise_their_cards(release):
    for node in release.nodes():
        assert node.devices("capacity") == ALL_DEVICES
        assert node.labels() == {
            "npu.product": "STCP920",
            "npu.count": "4",
            "npu.memory-mib": "16384",
            "npu.offered": "true",
            "npu-cluster.offered": "true",
            "npu-shared.offered": "true",
        }


def test_the_job_gets_right_answers_on_a_card_that_the_daemon_left_free(release, workloads):
    apply_example(workloads, "inference-job")
    (pod,) = wait_for("its pod", lambda: [p for p in workloads.pods("job-name") if p.node])
    log = pod.final_log("Succeeded")
    assert RIGHT_ANSWERS in log
    assert pod.manifest["spec"]["containers"][0]["securityContext"]["runAsNonRoot"]
    daemon = Node(release, pod.node).pod("serving")
    free_card = 1 - card_of(daemon)
    assert [cluster // 4 for cluster in npc_clusters_in(log)] == [free_card] * 4


def test_a_pod_that_asks_for_one_npc_cluster_sees_only_that(workloads):
    apply_example(workloads, "npc-cluster-pod")
    log = Pod(workloads, workloads.get("pod", "npc-cluster")).final_log("Succeeded")
    assert RIGHT_ANSWERS in log
    assert [cluster // 4 for cluster in npc_clusters_in(log)] == [CLUSTER_CARD]


def test_the_deployment_serves_from_shared_cards(workloads):
    apply_example(workloads, "serving-deployment")
    workloads.kubectl("rollout", "status", "deployment/digits", f"--timeout={TIMEOUT_S}s")
    assert [card_of(pod) for pod in workloads.pods("app=digits")] == [SHARED_CARD] * 2
    client = call_service(workloads, workloads.get("service", "digits"))
    assert RIGHT_ANSWERS in client.final_log("Succeeded")


def test_a_pod_that_asks_for_too_many_stays_pending(workloads):
    limits = {"stream.com/npu": ALL_DEVICES["npu"]}  # The daemon has one of them.
    pod = start_variant_of_job(workloads, resources={"limits": limits})
    verdict = wait_for("the scheduler", lambda: pod.condition("PodScheduled"))
    assert "Insufficient stream.com/npu" in verdict["message"]
    assert pod.status()["phase"] == "Pending"


def test_a_pod_that_asks_for_none_sees_none_whatever_its_environment_says(workloads):
    variables = {"STC_STATE_DIR": "/var/lib/stream-npu", "STC_SET_DEVICES": "0,1,2,3,4,5,6,7"}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    log = start_variant_of_job(workloads, resources={}, env=env).final_log("Failed")
    assert log.startswith("error: ")
    assert "stream.com/npu" in log


def test_a_holder_can_neither_widen_its_view_nor_inject_faults(release):
    holder = release.pods("serving")[0]
    with pytest.raises(CommandError, match=r"error: .*STC_SET_DEVICES"):
        holder.execute("env", f"STC_SET_DEVICES={4 * SHARED_CARD}", "stc", "smi")
    card = card_of(holder)
    with pytest.raises(CommandError, match=r"error: .*node"):
        holder.execute("stc", "fault", "inject", "lost", "--card", card)
