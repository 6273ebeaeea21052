"""Cards through DRA, on one node of a cluster whose alpha gates are all on or all off."""

import json

import pytest
import yaml

from tests.e2e.examples import RIGHT_ANSWERS, apply_example, card_of, npc_clusters_in
from tests.e2e.kubectl import TIMEOUT_S, Pod, wait_for
from tests.e2e.release import NAME, samples
from tests.support.commands import CommandError
from tests.support.paths import EXAMPLES

pytestmark = pytest.mark.long

DRIVER = CARD = "npu.stream.com"
NPC_CLUSTER = "npu-cluster.stream.com"
CDI_DIR = "/var/run/cdi"


@pytest.fixture(scope="module")
def node(any_release):
    """Its cards are all DRA's: one for the daemon, and two for claims."""
    any_release.uninstall()
    name = any_release.namespace.get("nodes")[-1]["metadata"]["name"]
    values = {
        "nodeSelector": {"kubernetes.io/hostname": name},
        "dra": {"enabled": True},
        "plugin": {"cards": [{"count": 3, "mode": "dra"}], "health": {"evictAfterSeconds": 3}},
        "serving": {"devices": {"mode": "dra"}, "shutdownDelaySeconds": 2},
    }
    try:
        any_release.install(values)
        yield any_release.nodes()[0]
    finally:
        any_release.uninstall()


@pytest.fixture(scope="module")
def gates(node):
    """Whether they are on, according to the API server itself."""
    page = node.release.namespace.kubectl("get", "--raw", "/metrics")
    lines = "\n".join(x for x in page.splitlines() if x.startswith("kubernetes_feature_enabled"))
    states = {x.labels["name"]: x.value for x in samples(lines, "kubernetes_feature_enabled")}
    (are_on,) = {states["DRAPartitionableDevices"], states["DRADeviceTaints"]}
    return bool(are_on)


def slices(node):
    return node.release.namespace.get("resourceslices", f"--field-selector=spec.driver={DRIVER}")


def devices(node):
    return {d["name"]: d for each in slices(node) for d in each["spec"].get("devices", ())}


def npc_clusters_of(pod):
    cards = json.loads(pod.execute("stc", "smi", "--json"))["cards"]
    return [each["npc_cluster"] for card in cards for each in card["clusters"]]


def idle_pod(namespace, name, device_class, card=None):
    """The spec of a pod that only holds one device, of this card if one is given."""
    template, job = yaml.safe_load_all((EXAMPLES / "dra-job.yaml").read_text())
    request = {"deviceClassName": device_class}
    if card is not None:
        expression = f"device.attributes['{DRIVER}'].card == {card}"
        request["selectors"] = [{"cel": {"expression": expression}}]
    template["metadata"]["name"] = name
    template["spec"]["spec"]["devices"]["requests"][0]["exactly"] = request
    namespace.apply(template)
    spec = job["spec"]["template"]["spec"]
    spec["resourceClaims"][0]["resourceClaimTemplateName"] = name
    spec["containers"][0] |= {"command": ["sh", "-c"], "args": ["trap exit TERM; sleep 1d & wait"]}
    return spec | {"restartPolicy": "Always"}


def start_holder(namespace, name, *device, **fields):
    spec = idle_pod(namespace, name, *device) | fields
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    return Pod(namespace, namespace.get("pod", name))


def start_holder_of_named_claim(namespace):
    """A 1.34 kubelet reports health only if the claim has the name by which the pod knows it."""
    request = {"name": "npu", "exactly": {"deviceClassName": CARD}}
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
    namespace.apply(
        kind | {"metadata": {"name": "npu"}, "spec": {"devices": {"requests": [request]}}}
    )
    claims = [{"name": "npu", "resourceClaimName": "npu"}]
    return start_holder(namespace, "named", CARD, resourceClaims=claims)


def running(pod):
    wait_for(f"{pod.name} to run", pod.is_ready)
    return pod


def assert_unschedulable(pod):
    def verdict():
        condition = pod.condition("PodScheduled")
        return condition.get("status") == "True" or "cannot allocate" in condition.get(
            "message", ""
        )

    wait_for(f"the scheduler's verdict on {pod.name}", verdict)
    assert pod.condition("PodScheduled")["status"] == "False"


def ready_pod(namespace, selector, other_than=None):
    def found():
        pods = [each for each in namespace.pods(selector) if each.name != other_than]
        return next((each for each in pods if each.is_ready()), None)

    return wait_for(f"a ready pod with {selector}", found)


def test_the_example_job_computes_on_a_claimed_card(node, tenants):
    apply_example(tenants, "dra-job")
    (pod,) = wait_for("its pod", lambda: tenants.pods("job-name"))
    log = pod.final_log("Succeeded")
    assert RIGHT_ANSWERS in log
    (card,) = {each // 4 for each in npc_clusters_in(log)}
    assert len(npc_clusters_in(log)) == 4
    assert card != card_of(node.pod("serving"))


def test_a_claim_gets_two_npc_clusters_of_one_card_and_the_exporter_names_its_pod(node, tenants):
    apply_example(tenants, "dra-npc-clusters")
    pod = ready_pod(tenants, "app=half-a-card")
    first, second = npc_clusters_of(pod)
    assert first // 4 == second // 4

    def attributed():
        found = samples(node.pod("exporter").metrics_page(9836), "stc_npu_allocation_info")
        own = (each.labels for each in found if each.labels["holder_pod"] == pod.name)
        return {int(labels["npc_cluster"]) for labels in own}

    wait_for("the exporter", lambda: attributed() == {first, second})
    wait_for("its model to be served", lambda: ":8001" in pod.log())


def test_a_card_and_its_part_are_never_held_together(node, tenants, gates):
    part = running(start_holder(tenants, "part", NPC_CLUSTER))
    whole = running(start_holder(tenants, "whole", CARD))
    split_card, whole_card = card_of(part), card_of(whole)
    assert split_card != whole_card
    around = start_holder(tenants, "around", CARD, split_card)
    within = start_holder(tenants, "within", NPC_CLUSTER, whole_card)
    assert_unschedulable(around)
    assert_unschedulable(within)

    # Only with counters is a card published in both forms, so that these two can take their turn.
    assert (f"card-{split_card}" in devices(node)) == gates
    assert (f"cluster-{4 * whole_card}" in devices(node)) == gates
    if gates:
        tenants.kubectl("delete", "pods", "part", "whole")
        assert card_of(running(around)) == split_card
        assert card_of(running(within)) == whole_card


def test_a_fault_evicts_the_holder_but_not_a_daemon_with_npc_clusters_left(
    node, tenants, gates, stopwatch
):
    labels = {"app": "holder"}
    template = {"metadata": {"labels": labels}, "spec": idle_pod(tenants, "holder", NPC_CLUSTER)}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
    tenants.apply(kind | {"metadata": {"name": "holder"}, "spec": spec})
    holder = ready_pod(tenants, "app=holder")
    daemon = node.pod("serving")
    broken = [npc_clusters_of(running(pod))[0] for pod in (daemon, holder)]

    def reasons():
        events = tenants.get("events", f"--field-selector=involvedObject.name={holder.name}")
        return {each["reason"] for each in events}

    try:
        with stopwatch("from a fault until a claim's pod runs elsewhere (evictAfterSeconds: 3)"):
            for number in broken:
                node.stc("fault", "inject", "ecc-uncorrectable", "--cluster", number)
            successor = ready_pod(tenants, "app=holder", other_than=holder.name)
        assert npc_clusters_of(successor)[0] not in broken
        assert ("NPUEvicted" in reasons()) != gates
        if gates:
            taints = devices(node)[f"cluster-{broken[-1]}"]["taints"]
            assert [each["effect"] for each in taints] == ["NoSchedule", "NoExecute"]
        else:
            assert f"cluster-{broken[-1]}" not in devices(node)
        assert "deletionTimestamp" not in daemon.namespace.get("pod", daemon.name)["metadata"]
        assert daemon.is_ready()
    finally:
        for number in broken:
            node.stc("smi", "-r", "-i", number // 4)


def test_claims_survive_restarts_of_the_kubelet_and_the_driver_and_lost_cdi_files(
    node, tenants, on_node, pytestconfig, stopwatch
):
    def kill(pod):
        container = pod.container_id()
        on_node(node, f"ctr --namespace k8s.io tasks kill --signal SIGKILL {container}")
        wait_for(f"{pod.name} to restart", lambda: pod.container_id() != container)
        running(pod)

    def slice_uids():
        return {each["metadata"]["uid"] for each in slices(node)}

    def cdi_files():
        return on_node(node, f"ls {CDI_DIR}").split()

    holder = running(start_holder(tenants, "survivor", CARD))
    held, container = npc_clusters_of(holder), holder.container_id()
    uids, files = slice_uids(), cdi_files()
    with stopwatch("from a kubelet's restart until its slices are back"):
        on_node(node, pytestconfig.getoption("restart_kubelet"))
        wait_for("new slices", lambda: slice_uids() - uids)
    kill(node.pod("plugin"))
    assert holder.container_id() == container

    on_node(node, f"find {CDI_DIR} -name '{DRIVER}-*' -delete")
    wait_for("the CDI files", lambda: cdi_files() == files)
    kill(holder)
    assert npc_clusters_of(holder) == held

    # Its card is unprepared and prepared again by the new driver and the new kubelet.
    successor = start_holder(tenants, "successor", CARD, held[0] // 4)
    tenants.kubectl("delete", "pod", holder.name)
    assert npc_clusters_of(running(successor)) == held


def test_a_pending_claim_cannot_take_the_daemons_card_and_the_daemon_serves(node, tenants, gates):
    for number in range(2 if gates else 1):  # Every other card that can be had whole.
        running(start_holder(tenants, f"other-{number}", CARD))
    rival = start_holder(tenants, "rival", CARD)
    assert_unschedulable(rival)
    old = node.pod("serving")
    card = card_of(old)
    old.namespace.kubectl("delete", "pod", old.name)
    new = ready_pod(old.namespace, "app.kubernetes.io/component=serving", other_than=old.name)
    assert card_of(new) == card
    assert_unschedulable(rival)
    tenants.kubectl("delete", "pods", "--all")
    assert "Succeeded" in node.release.helm("test", NAME, f"--timeout={TIMEOUT_S}s")


def test_a_nodes_credentials_write_no_slice_of_another_node(node, tmp_path):
    plugin = node.pod("plugin").credentials(tmp_path)

    def publish_for(name):
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        manifest = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": "trial"},
            "spec": {"driver": DRIVER, "nodeName": name, "pool": pool},
        }
        options = ("--dry-run=server", "--validate=false", "--filename=-")
        plugin.kubectl("create", *options, stdin=json.dumps(manifest))

    publish_for(node.name)
    with pytest.raises(CommandError, match="only its own slices"):
        publish_for("another-node")


def test_a_fault_shows_in_the_status_of_a_pod_that_is_not_evicted(node, tenants, gates):
    if not gates:
        pytest.skip("needs the kubelet's gate ResourceHealthStatus")
    node.release.upgrade({"plugin": {"health": {"evictAfterSeconds": 0}}})
    node.release.wait_until_ready()
    pod = running(start_holder_of_named_claim(tenants))
    card = card_of(pod)
    node.stc("fault", "inject", "overheat", "--card", card)
    try:
        wait_for("its status", lambda: '"Unhealthy"' in json.dumps(pod.status()))
    finally:
        node.stc("fault", "clear", "--card", card)
    wait_for("its recovery", lambda: '"Unhealthy"' not in json.dumps(pod.status()))


def test_an_uninstall_ends_the_daemon_and_leaves_nothing(node, tenants, on_node):
    tenants.kubectl("delete", "resourceclaims,resourceclaimtemplates", "--all")
    node.release.uninstall()
    folders = f"{CDI_DIR} /var/lib/kubelet/plugins_registry /var/lib/stream-npu"
    assert not on_node(node, f"find {folders} -name '{DRIVER}*' -o -name stc-dra.sock -o -name dra")
    assert not node.labels()
    kinds = "deviceclasses,resourceclaims,resourceslices"
    cluster = node.release.namespace
    wait_for("the kubelet to delete the slices", lambda: not cluster.get(kinds, "--all-namespaces"))
