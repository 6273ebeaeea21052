import json
import re
import shutil
import socket
import time

from deviceplugin.kubelet.sockets import DRA_SOCKET
from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.injection import HealthPolicy, inject, reset_card, write_policy
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB
from npu.hardware.state.slots import Counters
from tests.support.cards import EVERY_ENGINE_BUSY, make_cards, run_python
from tests.support.daemons import wait_until
from tests.support.fake_pod_resources import pod, reply
from tests.support.paths import REPOSITORY
from tests.support.plugins import stc_plugin

MANUAL = REPOSITORY / "docs/reference/metrics.md"
ONE_RUN_ON_CLUSTER_0 = "held_clusters(os.environ)[0].record(Counters(**ONE_RUN))"


def test_work_shows_in_the_series_of_its_cluster_and_card(exporter, environ, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    cluster = held_clusters(environ)[6]
    cluster.reserve(3 * MIB, "weights")
    counted = {"instructions": 2, "macs": 3, "vme_operations": 4, "mte_bytes": 5, "ddr_bytes": 6}
    modelled = EVERY_ENGINE_BUSY | {"dma_out_cycles": 7, "extrapolated_cycles": 8}
    cluster.record(Counters(busy_ns=100 * 10**9, peer_bytes=9, **counted, **modelled))
    page = exporter.scrape()
    for engine, cycles in {"mme": 800, "dma_out": 7}.items():
        name = "stc_npu_cluster_modelled_busy_cycles_total"
        assert page.values(name, npc_cluster=6, engine=engine) == [cycles]
    for name, value in {
        "host_utilisation_ratio": 1,
        "memory_used_bytes": 3 * MIB,
        "memory_capacity_bytes": 100 * MIB,
        "host_busy_seconds_total": 100,
        "instructions_total": 2,
        "mme_macs_total": 3,
        "vme_operations_total": 4,
        "mte_bytes_total": 5,
        "sysdma_bytes_total": 6,
        "peer_bytes_total": 9,
        "modelled_cycles_total": 800,
        "modelled_extrapolated_cycles_total": 8,
    }.items():
        assert page.values(f"stc_npu_cluster_{name}", card=1, npc_cluster=6) == [value]
    for name, of_both_cards in {
        "host_utilisation_ratio": [0, 0.25],
        "memory_used_bytes": [0, 3 * MIB],
        "memory_capacity_bytes": [400 * MIB, 400 * MIB],
        "modelled_power_watts": [30, 62.5],
        "modelled_temperature_celsius": [30, 41.25],
    }.items():
        assert page.values(f"stc_npu_{name}") == of_both_cards


def test_a_fault_shows_until_the_reset_and_its_count_stays(tmp_path, exporter):
    def readings():
        page, labels = exporter.scrape(), {"npc_cluster": 6, "kind": "ecc-uncorrectable"}
        return [
            *page.values("stc_npu_healthy", card=1),
            *page.values("stc_npu_cluster_healthy", npc_cluster=6),
            *page.values("stc_npu_quarantined", card=1),
            *page.values("stc_npu_cluster_fault_active", **labels),
            *page.values("stc_npu_cluster_faults_total", **labels),
        ]

    assert readings() == [1, 1, 0, 0, 0]
    write_policy(tmp_path, HealthPolicy(quarantine_failures=1))
    inject(tmp_path, Kind.ECC_UNCORRECTABLE, ClusterId(1, 2), time.time_ns())
    assert readings() == [0, 0, 1, 1, 1]
    reset_card(tmp_path, 1)
    assert readings() == [1, 1, 0, 0, 1]


def test_a_lost_cards_readings_are_dropped_rather_than_frozen(tmp_path, exporter):
    exporter.scrape()
    inject(tmp_path, Kind.LOST, 1, time.time_ns())
    page = exporter.scrape()
    assert page.values("stc_npu_healthy") == [1, 0]
    assert {sample.name for sample in page.samples if sample.labels.get("card") == "1"} == {
        "stc_npu_info",
        "stc_npu_healthy",
        "stc_npu_quarantined",
        "stc_npu_cluster_healthy",
        "stc_npu_cluster_fault_active",
        "stc_npu_cluster_faults_total",
    }


def test_counters_never_go_back_unless_the_card_is_made_anew(tmp_path, environ, exporter):
    def instructions():
        return exporter.scrape().values("stc_npu_cluster_instructions_total", npc_cluster=0)

    run_python(environ, ONE_RUN_ON_CLUSTER_0)
    assert instructions() == [10]
    (tmp_path / "card-0/cluster-0/holders/slot-0").write_text("rubbish")
    inject(tmp_path, Kind.LOST, 0, time.time_ns())
    assert instructions() == []
    reset_card(tmp_path, 0)
    assert instructions() == [10]

    shutil.rmtree(tmp_path / "card-0")
    assert instructions() == []
    make_cards(tmp_path)
    assert instructions() == [0]


def test_rubbish_in_one_cards_files_leaves_the_other_cards_series_alone(tmp_path, exporter):
    def second_card(page):
        return [sample for sample in page.samples if sample.labels.get("card") == "1"]

    before = exporter.scrape()
    identity = {"version": 1, "cluster": 0, "spec": {"product": '\ud800"\n'}}
    (tmp_path / "card-0/cluster-0/identity.json").write_text(json.dumps(identity))
    (tmp_path / "card-0/cluster-1/identity.json").write_bytes(b"\xff")
    (tmp_path / "card-0/cluster-2/faults.json").write_text("[]")
    (tmp_path / "card-0/cluster-3/holders").rmdir()
    page = exporter.scrape()
    assert page.values("stc_npu_info", card=0, product='?"?') == [1]
    assert page.values("stc_npu_cluster_healthy", card=0) == [1, 0, 0, 0]
    assert second_card(page) == second_card(before)


def test_a_plugin_is_up_only_while_it_lives(tmp_path, exporter, kubelet):
    def plugin_up():
        return exporter.scrape().values("stc_npu_plugin_up")

    assert plugin_up() == [0]
    with stc_plugin(tmp_path / "other-cards", kubelet.folder) as plugin:
        wait_until(lambda: plugin_up() == [1])
        plugin.kill()
        plugin.wait()
    assert len(list(kubelet.folder.glob("*.sock"))) == 2  # The kubelet's, and the one left behind.
    assert plugin_up() == [0]


def test_a_plugin_whose_cards_are_all_dras_is_up(exporter, kubelet):
    with socket.create_server(str(kubelet.folder / DRA_SOCKET), family=socket.AF_UNIX):
        assert exporter.scrape().values("stc_npu_plugin_up") == [1]
    assert exporter.scrape().values("stc_npu_plugin_up") == [0]


def test_the_manual_lists_every_metric_with_its_labels_and_help(exporter, pod_resources):
    pod_resources.answer = reply(pod("web", "stream.com/npu", "card-0"))
    exporter.poll()
    exported = {
        family.samples[0].name: (set(family.samples[0].labels), family.documentation)
        for family in exporter.scrape().families
    }
    section = MANUAL.read_text().partition("## The daemon")[0]
    table = re.findall(r"^\| `(stc_\w+)` \| \w+ \|(.*)\| (.*) \|$", section, re.MULTILINE)
    listed = {name: (set(re.findall(r"\w+", labels)), text) for name, labels, text in table}
    assert listed == exported
