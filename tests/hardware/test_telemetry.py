import json
import time

import pytest

from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.injection import clear, inject
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import find_clusters
from npu.hardware.state.slots import Counters
from npu.hardware.state.statefile import MAX_COUNT
from npu.hardware.telemetry import CardReading, read_cards
from tests.support.cards import EVERY_ENGINE_BUSY, make_cards

NOW_NS = 10**18
ALWAYS_BUSY_NS = 100 * 10**9


@pytest.fixture(autouse=True)
def _stopped_clock(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: NOW_NS)


def cards(state_dir, now_ns=NOW_NS):
    return read_cards(state_dir, find_clusters(state_dir), now_ns)


@pytest.mark.parametrize(("busy", "power_w", "heat_c"), [(0, 30, 30), (2, 95, 52.5), (4, 160, 75)])
def test_power_and_temperature_follow_the_busy_clusters(tmp_path, environ, busy, power_w, heat_c):
    for cluster in held_clusters(environ)[:busy]:
        cluster.record(Counters(busy_ns=ALWAYS_BUSY_NS, **EVERY_ENGINE_BUSY))
    (card,) = cards(tmp_path)
    assert card.host_utilisation == busy / 4
    assert (card.modelled_power_w, card.modelled_temperature_c) == (power_w, heat_c)


@pytest.mark.parametrize(
    ("busy", "share"),
    [
        ({}, 0),
        ({"mme_cycles": 50}, 0.25),
        ({"vme_cycles": 100, "mte_cycles": 100}, 0.25),
        ({"dma_in_cycles": 100, "dma_out_cycles": 100}, 0.25),
    ],
)
def test_power_follows_the_engines_that_the_work_keeps_busy(tmp_path, environ, busy, share):
    for cluster in held_clusters(environ):
        cluster.record(Counters(busy_ns=ALWAYS_BUSY_NS, cycles=100, **busy))
    assert cards(tmp_path)[0].modelled_power_w == 30 + 130 * share


def test_one_visible_cluster_can_be_fully_used_but_draws_only_its_share(tmp_path, environ):
    held_clusters(environ)[1].record(Counters(busy_ns=ALWAYS_BUSY_NS, **EVERY_ENGINE_BUSY))
    (card,) = read_cards(tmp_path, [ClusterId(0, 1)], NOW_NS)
    assert (card.host_utilisation, card.modelled_power_w) == (1, 62.5)


def test_an_overheated_card_cools_when_the_fault_ends_and_before_it_recovers(tmp_path, environ):
    inject(tmp_path, Kind.OVERHEAT, 0, NOW_NS, duration_s=1)
    (hot,), (cooled,) = cards(tmp_path), cards(tmp_path, NOW_NS + 2 * 10**9)
    assert (hot.modelled_temperature_c, hot.healthy) == (90, False)
    assert (cooled.modelled_temperature_c, cooled.healthy) == (30, False)


def test_a_lost_card_has_health_and_faults_but_no_readings_until_it_is_back(tmp_path, environ):
    inject(tmp_path, Kind.LOST, 0, NOW_NS)
    (card,) = cards(tmp_path)
    assert card.clusters[0].health.problem == "the card fell off the bus"
    assert card.clusters[0].fault_totals[Kind.LOST] == 1
    assert card.host_utilisation is card.memory_used_bytes is card.memory_capacity_bytes is None
    assert card.modelled_power_w is card.modelled_temperature_c is None
    clear(tmp_path, 0, NOW_NS)
    assert cards(tmp_path)[0].modelled_power_w == 30


@pytest.mark.parametrize("name", ["identity.json", "faults.json"])
def test_a_broken_file_makes_only_its_own_card_unhealthy(tmp_path, name):
    make_cards(tmp_path, 2)
    (tmp_path / "card-0/cluster-1" / name).write_text("rubbish")
    broken, other = cards(tmp_path)
    assert [cluster.healthy for cluster in broken.clusters] == [True, False, True, True]
    assert name in broken.clusters[1].health.problem
    assert (broken.healthy, other.healthy) == (False, True)


def test_stored_counts_of_any_size_are_brought_into_range(tmp_path, environ):
    inject(tmp_path, Kind.ECC_CORRECTABLE, 0, NOW_NS)
    folder = tmp_path / "card-0/cluster-0"
    log = json.loads((folder / "faults.json").read_text())
    (folder / "faults.json").write_text(json.dumps(log | {"totals": {"hang": 10**400}}))
    totals = {"version": 1, "slots": {"slot-0": {"busy_ns": -(10**400)}}}
    (folder / "totals.json").write_text(json.dumps(totals))
    cluster = cards(tmp_path)[0].clusters[0]
    assert (cluster.fault_totals[Kind.HANG], cluster.usage.counters.busy_ns) == (MAX_COUNT, 0)


def test_each_card_has_a_serial_and_a_bus_id_of_its_own():
    many = [CardReading(index, ()) for index in range(300)]
    assert len({card.serial for card in many}) == len({card.bus_id for card in many}) == 300
