"""`cards-1/` is a state folder that release 0.1.0 wrote. Every later release must open it whole.

A node keeps its cards through an upgrade, so never edit that folder or write it anew. A new
version of the format gets a folder beside it.
"""

import fcntl
import json
import shutil
from pathlib import Path

import pytest

from deviceplugin.config import CardGroup, Config
from deviceplugin.inventory.card import Card
from deviceplugin.inventory.devices import Inventory
from deviceplugin.resources import Mode
from npu.errors import DeviceError
from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.injection import HealthPolicy, clear, inject, reset_card, write_policy
from npu.hardware.faults.records import Kind, read_log
from npu.hardware.ids import ClusterId
from npu.hardware.spec import GIB, MIB
from npu.hardware.state.node import create_cards, find_clusters, read_cluster
from npu.hardware.state.slots import Counters
from npu.hardware.state.statefile import FORMAT_VERSION
from npu.hardware.telemetry import read_cards

SECOND_NS = 10**9
WRITTEN_NS = 1_700_000_000 * SECOND_NS
LATER_NS = WRITTEN_NS + 60 * SECOND_NS
ONE_RUN = Counters(SECOND_NS, *range(102, 115))
RESOURCES = ("stream.com/npu-cluster", "stream.com/npu-shared")
SLOT = "card-0/cluster-0/holders/slot-0"
NEWER = FORMAT_VERSION + 1


@pytest.fixture
def state(tmp_path):
    shutil.copytree(Path(__file__).parent / "cards-1", tmp_path, dirs_exist_ok=True)
    for folder in tmp_path.glob("card-*/cluster-*"):  # Git keeps no empty folder, and no mode.
        (folder / "holders").mkdir(exist_ok=True)
        (folder / "holders").chmod(0o777)
    return tmp_path


def clusters(state, now_ns):
    cards = read_cards(state, find_clusters(state), now_ns)
    return [cluster for card in cards for cluster in card.clusters]


def dead(state, now_ns):
    return [int(each.id) for each in clusters(state, now_ns) if not each.healthy]


def contents(state):
    return {path: path.read_bytes() for path in state.rglob("*") if path.is_file()}


def hold_first(state):
    (held,) = held_clusters({"STC_STATE_DIR": str(state), "STC_SET_DEVICES": "0"})
    return held


def test_the_cards_keep_their_identity_and_their_faults(state):
    found = clusters(state, WRITTEN_NS + 2 * SECOND_NS)
    assert [(x.spec.product, x.spec.ddr_bytes) for x in found] == [("STCP920", 4 * GIB)] * 8
    assert [x.health.active for x in found] == [
        *(set(), set(), {Kind.HANG}, {Kind.ECC_UNCORRECTABLE}),
        *[{Kind.LOST}] * 4,
    ]
    assert [{kind: n for kind, n in x.fault_totals.items() if n} for x in found] == [
        *({}, {Kind.ECC_CORRECTABLE: 49}, {Kind.HANG: 1}, {Kind.ECC_UNCORRECTABLE: 1}),
        *[{Kind.OVERHEAT: 2, Kind.LOST: 1}] * 4,
    ]
    assert [x.quarantined for x in found] == [False] * 4 + [True] * 4


def test_a_fault_keeps_its_times(state):
    assert 2 not in dead(state, WRITTEN_NS + SECOND_NS - 1)
    assert 2 in dead(state, WRITTEN_NS + 35 * SECOND_NS - 1)
    assert dead(state, WRITTEN_NS + 35 * SECOND_NS) == [3, 4, 5, 6, 7]


def test_the_policy_the_errors_and_the_failures_so_far_still_count(state):
    inject(state, Kind.ECC_CORRECTABLE, ClusterId(0, 1), LATER_NS)  # The 50th, and a third failure.
    assert read_log(read_cluster(state, ClusterId(0, 0))).quarantined


def test_a_holder_of_that_release_is_seen_with_its_memory_and_load(state):
    with (state / SLOT).open() as slot:
        fcntl.flock(slot, fcntl.LOCK_EX)
        usage = clusters(state, WRITTEN_NS)[0].usage
    (holder,) = usage.holders
    assert (holder.process, holder.reserved_bytes) == ((42, "node-1", "stc"), 48 * MIB)
    assert usage.utilisation == 1
    assert usage.activity == pytest.approx(ONE_RUN.activity)


def test_counters_go_on_from_the_slots_and_from_the_kept_totals(state):
    for held in held_clusters({"STC_STATE_DIR": str(state), "STC_SET_DEVICES": "0,1"}):
        held.record(ONE_RUN)
    from_slot, from_totals, *_ = (each.usage.counters for each in clusters(state, LATER_NS))
    assert from_slot == tuple(3 * count for count in ONE_RUN)
    assert from_totals == tuple(2 * count for count in ONE_RUN)


def test_the_plugin_takes_the_cards_over_as_they_are(state):
    before = contents(state)
    with (state / SLOT).open() as slot:
        fcntl.flock(slot, fcntl.LOCK_EX)  # A card whose offer was forgotten would now be withheld.
        cards = [Card(state, number, resource) for number, resource in enumerate(RESOURCES)]
        assert [int(each) for card in cards for each in card.outages(LATER_NS)] == [3, 4, 5, 6, 7]
        assert not any(card.blockers() for card in cards)
    assert contents(state) == before


def from_a_newer_release(path):
    """Gives the words that must refuse it."""
    path.write_text(json.dumps({"version": NEWER, "all else": "has changed"}))
    return f"{path} is in version {NEWER} of the state format"


@pytest.mark.parametrize("name", ["cluster-0/identity.json", "cluster-0/faults.json", "offer.json"])
def test_the_plugin_withholds_a_card_of_a_newer_release_and_leaves_it_alone(state, name):
    refusal = from_a_newer_release(state / "card-0" / name)
    before = contents(state)
    problem = Inventory(state, Config(cards=(CardGroup(mode=Mode.CLUSTER),))).devices[0].problem
    assert problem.startswith(refusal)
    assert problem.endswith("upgrade stream-npu")
    assert contents(state) == before


@pytest.mark.parametrize(
    ("name", "action"),
    [
        ("card-0/cluster-3/identity.json", lambda state: create_cards(state, 1)),
        ("card-0/cluster-0/identity.json", hold_first),
        ("card-0/cluster-3/identity.json", lambda state: reset_card(state, 0)),
        ("card-0/cluster-3/faults.json", lambda state: reset_card(state, 0)),
        ("card-0/cluster-3/faults.json", lambda state: clear(state, 0, WRITTEN_NS)),
        ("card-0/cluster-3/faults.json", lambda state: inject(state, Kind.LOST, 0, LATER_NS)),
        ("policy.json", lambda state: inject(state, Kind.LOST, 0, LATER_NS)),
        ("policy.json", lambda state: write_policy(state, HealthPolicy())),
    ],
)
def test_a_file_of_a_newer_release_is_refused_by_name_and_nothing_changes(state, name, action):
    refusal = from_a_newer_release(state / name)
    before = contents(state)
    with pytest.raises(DeviceError) as caught:
        action(state)
    assert refusal in str(caught.value)
    assert contents(state) == before


def test_totals_of_a_newer_release_are_not_replaced(state):
    from_a_newer_release(state / "card-0/cluster-0/totals.json")
    before = contents(state)
    Card(state, 0, RESOURCES[0]).keep_totals()
    assert contents(state) == before


def test_a_slot_of_a_newer_release_is_passed_over(state):
    newer = b"STCH" + NEWER.to_bytes(4, "little") + bytes(1000)
    (state / SLOT).write_bytes(newer)
    hold_first(state).reserve(MIB, "weights")
    assert clusters(state, LATER_NS)[0].memory_used_bytes == MIB
    assert (state / SLOT).read_bytes() == newer
