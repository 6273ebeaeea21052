"""What makes a device unhealthy, and what brings it back."""

import os
import time

import pytest

from deviceplugin.inventory.card import Card
from npu.errors import DeviceMemoryError
from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.injection import clear, inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import create_cards
from npu.hardware.state.slots import Counters
from npu.hardware.state.usage import kept_totals
from tests.support.cards import ONE_RUN, first_cluster
from tests.support.daemons import wait_until
from tests.support.plugins import (
    ALL_HEALTHY,
    EVERY_MODE,
    SECOND_BROKEN,
    WHOLE,
    first_connections,
    running_plugin,
)


def test_a_dead_cluster_takes_its_whole_card_or_every_share_but_no_other_cluster(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet, EVERY_MODE):
        whole, cluster, shared = first_connections(kubelet)
        for card in (0, 1, 3):
            inject(tmp_path, Kind.ECC_UNCORRECTABLE, ClusterId(card, 2), time.time_ns())
        whole.wait_for_unhealthy("card-0")
        cluster.wait_for_unhealthy("cluster-6")
        shared.wait_for_unhealthy("card-3-share-0", "card-3-share-1")


def test_a_card_fault_takes_all_four_clusters_and_they_recover_by_themselves(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet, EVERY_MODE, health={"holdSeconds": 0.05}):
        _, cluster, _ = first_connections(kubelet)
        inject(tmp_path, Kind.OVERHEAT, 2, time.time_ns())
        cluster.wait_for_unhealthy("cluster-8", "cluster-9", "cluster-10", "cluster-11")
        clear(tmp_path, 2, time.time_ns())
        cluster.wait_for_unhealthy()


def test_a_fault_is_seen_at_the_very_next_poll(tmp_path):
    card = Card(tmp_path, 0, WHOLE)
    assert card.outages(0) == {}
    inject(tmp_path, Kind.ECC_UNCORRECTABLE, ClusterId(0, 3), now_ns=1)
    assert list(card.outages(2)) == [ClusterId(0, 3)]


def test_an_outage_dates_from_its_first_fault_also_for_a_new_plugin(tmp_path):
    second_ns, dead = 10**9, ClusterId(0, 3)
    card = Card(tmp_path, 0, WHOLE)
    inject(tmp_path, Kind.OVERHEAT, 0, now_ns=100 * second_ns, duration_s=1)
    assert Card(tmp_path, 0, WHOLE).outages(105 * second_ns)[dead].since_ns == 100 * second_ns
    card.outages(105 * second_ns)
    inject(tmp_path, Kind.ECC_UNCORRECTABLE, dead, now_ns=106 * second_ns)
    assert card.outages(200 * second_ns)[dead].since_ns == 100 * second_ns
    reset_card(tmp_path, 0)
    assert card.outages(201 * second_ns) == {}
    inject(tmp_path, Kind.LOST, 0, now_ns=202 * second_ns)
    assert card.outages(203 * second_ns)[dead].since_ns == 202 * second_ns


def test_a_quarantine_dates_from_the_failure_that_began_it(tmp_path):
    card, minute_ns = Card(tmp_path, 0, WHOLE), 60 * 10**9
    for minute in range(1, 6):
        inject(tmp_path, Kind.OVERHEAT, 0, now_ns=minute * minute_ns, duration_s=1)
    assert {each.since_ns for each in card.outages(60 * minute_ns).values()} == {5 * minute_ns}


def test_the_configured_threshold_decides_when_ecc_errors_are_fatal(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet, health={"eccThreshold": 3}):
        connection = kubelet.next_registration()
        for card, count in ((0, 2), (1, 3)):
            inject(tmp_path, Kind.ECC_CORRECTABLE, card, time.time_ns(), count=count)
        connection.wait_for_unhealthy("card-1")


def test_a_fault_outlives_a_restart_and_is_in_the_first_list(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet):
        kubelet.next_registration()
        inject(tmp_path, Kind.ECC_UNCORRECTABLE, 1, time.time_ns())
    with running_plugin(tmp_path, kubelet):
        connection = kubelet.next_registration()
        assert connection.next_listing() == SECOND_BROKEN
        reset_card(tmp_path, 1)
        assert connection.next_listing() == ALL_HEALTHY


def test_what_a_holder_gets_wrong_never_changes_health(tmp_path):
    create_cards(tmp_path, 1)
    with pytest.raises(DeviceMemoryError):
        held_clusters({"STC_STATE_DIR": str(tmp_path)})[0].reserve(2**40, "a huge model")
    (tmp_path / "card-0/cluster-1/holders/slot-0").write_text("rubbish")
    os.mkfifo(tmp_path / "card-0/cluster-1/holders/slot-1")
    card = Card(tmp_path, 0, WHOLE)
    card.keep_totals()
    assert card.outages(time.time_ns()) == {}


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda path: path.write_bytes(b"\xff" * 2**20), id="bytes"),
        pytest.param(lambda path: path.write_text('{"version": 1, "faults": 7}'), id="shape"),
        pytest.param(os.mkfifo, id="fifo"),
        pytest.param(os.mkdir, id="folder"),
    ],
)
def test_rubbish_in_a_record_of_faults_harms_that_card_alone(tmp_path, connection, spoil):
    spoil(tmp_path / "card-1/cluster-5/faults.json")
    assert connection.next_listing() == SECOND_BROKEN
    assert connection.allocate(["card-0"])


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda folder: (folder / "identity.json").write_text("{"), id="identity"),
        pytest.param(lambda folder: folder.rename(folder.with_name("gone")), id="lost"),
    ],
)
def test_a_broken_card_is_unhealthy_until_it_is_mended(tmp_path, connection, spoil):
    spoil(tmp_path / "card-1/cluster-6")
    assert connection.next_listing() == SECOND_BROKEN
    create_cards(tmp_path, 2)
    assert connection.next_listing() == ALL_HEALTHY


def test_only_a_change_of_health_is_sent(tmp_path, connection, caplog):
    (tmp_path / "card-0/cluster-0/holders/slot-0").write_text("a holder's rubbish")
    (tmp_path / "card-1/cluster-6/identity.json").write_text("{")
    assert connection.next_listing() == SECOND_BROKEN
    (tmp_path / "card-1/cluster-6/identity.json").unlink()
    wait_until(lambda: "No such file" in caplog.text)
    create_cards(tmp_path, 2)
    assert connection.next_listing() == ALL_HEALTHY


def test_a_card_that_cannot_be_made_harms_no_other(tmp_path, kubelet):
    (tmp_path / "card-1").write_text("in the way")
    with running_plugin(tmp_path, kubelet):
        assert kubelet.next_registration().next_listing() == SECOND_BROKEN


def test_cards_work_even_if_the_health_settings_cannot_be_written(tmp_path, kubelet, caplog):
    (tmp_path / "policy.json").mkdir()
    with running_plugin(tmp_path, kubelet):
        assert kubelet.next_registration().next_listing() == ALL_HEALTHY
    assert "the health settings are not in effect" in caplog.text


def test_the_plugin_keeps_the_holders_totals(tmp_path, connection):
    held_clusters({"STC_STATE_DIR": str(tmp_path)})[0].record(Counters(**ONE_RUN))
    wait_until(lambda: kept_totals(first_cluster(tmp_path)) == {"slot-0": Counters(**ONE_RUN)})
