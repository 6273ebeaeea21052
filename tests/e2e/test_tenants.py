"""What a pod does with its card's writable folder harms neither the node nor the next pod."""

from tests.e2e.examples import start_variant_of_job
from tests.e2e.release import ALL_DEVICES, CLUSTER_CARD

FOLDERS = f"/var/lib/stream-npu/card-{CLUSTER_CARD}/cluster-*/holders"
LITTER = f"""
for folder in {FOLDERS}; do cd $folder; seq -f slot-%g 0 255 | xargs mkdir -p; done
until mkdir -p -m 700 private && echo secret > private/note; do :; done 2> /dev/null
stat --file-system --format=%T .
exec 3> unseen; rm -f unseen; exec head --bytes=256M /dev/zero >&3
"""
HOLD = "import os, npu.hardware.access.holder as h; print(len(h.held_clusters(os.environ)), 'held')"
INSPECT = f'find {FOLDERS} -mindepth 1; python -c "{HOLD}"'


def run_on_the_cluster_card(workloads, script, node):
    limits = {"stream.com/npu-cluster": 4, "memory": "64Mi"}
    container = {"command": ["sh", "-c", script], "args": [], "resources": {"limits": limits}}
    return start_variant_of_job(workloads, node, **container)


def test_a_pod_fills_only_its_own_memory_and_leaves_nothing_for_the_next(release, workloads):
    node = release.nodes()[0]
    first = run_on_the_cluster_card(workloads, LITTER, node.name)
    assert first.final_log("Failed") == "tmpfs\n"
    assert first.status()["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 137
    workloads.kubectl("delete", "pod", first.name)

    second = run_on_the_cluster_card(workloads, INSPECT, node.name)
    assert second.final_log("Succeeded") == "4 held\n"
    assert "discarded" not in node.pod("plugin").execute("ls", "/dev/shm/stream-npu")
    assert node.devices() == ALL_DEVICES
    page = node.pod("exporter").metrics_page(9836)
    assert f'stc_npu_healthy{{card="{CLUSTER_CARD}"}} 1.0' in page
