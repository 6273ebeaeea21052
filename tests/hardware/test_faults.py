"""Faults and recovery, on a clock that the tests set."""

import pytest

from npu.errors import NpuError
from npu.hardware.faults.health import HealthReader, read_health
from npu.hardware.faults.injection import HealthPolicy, clear, inject, reset_card, write_policy
from npu.hardware.faults.records import FAULTS_FILE, TRAITS, Kind, read_log
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import create_cards, find_clusters, read_cluster

SECOND = 10**9
TARGET = ClusterId(1, 2)
WHOLE_CARD = [4, 5, 6, 7]


@pytest.fixture
def node(tmp_path):
    create_cards(tmp_path, 2)
    policy = HealthPolicy(hold_s=10, ecc_threshold=5, quarantine_failures=3, quarantine_window_s=99)
    write_policy(tmp_path, policy)
    return tmp_path


def dead(node, time_s):
    clusters = (read_cluster(node, each) for each in find_clusters(node))
    return [int(each.id) for each in clusters if read_health(each, int(time_s * SECOND)).problem]


@pytest.mark.parametrize("kind", Kind)
def test_a_fault_has_its_scope_and_its_recovery(node, kind):
    traits = TRAITS[kind]
    target, expected = (1, WHOLE_CARD) if traits.takes_card else (TARGET, [6])
    inject(node, kind, target, 0, count=5 if kind is Kind.ECC_CORRECTABLE else 1)
    assert dead(node, 1000) == expected
    clear(node, 1, 1000 * SECOND)
    assert dead(node, 1009.9) == expected
    assert dead(node, 1010) == (expected if traits.needs_reset else [])
    reset_card(node, 1)
    assert dead(node, 1010) == []


def test_a_fault_with_a_duration_recovers_with_no_process_to_help(node):
    inject(node, Kind.OVERHEAT, 1, 0, duration_s=5)
    assert [dead(node, time_s) for time_s in (0, 14.9, 15)] == [WHOLE_CARD, WHOLE_CARD, []]


def test_a_hang_is_noticed_only_if_it_outlasts_the_watchdog(node):
    inject(node, Kind.HANG, TARGET, 0, duration_s=0.5)
    assert dead(node, 0.2) == dead(node, 2) == []
    inject(node, Kind.HANG, TARGET, 10 * SECOND)
    assert (dead(node, 10.9), dead(node, 11)) == ([], [6])


def test_correctable_errors_are_counted_until_the_threshold_makes_them_fatal(node):
    inject(node, Kind.ECC_CORRECTABLE, TARGET, 0, count=4)
    assert dead(node, 1) == []
    inject(node, Kind.ECC_CORRECTABLE, TARGET, SECOND)
    assert dead(node, 1) == [6]
    reset_card(node, 1)
    inject(node, Kind.ECC_CORRECTABLE, TARGET, 2 * SECOND)
    log = read_log(read_cluster(node, TARGET))
    assert (dead(node, 3), log.correctable_errors, log.totals[Kind.ECC_CORRECTABLE]) == ([], 1, 6)


def test_a_card_that_keeps_failing_is_quarantined_until_it_is_reset(node):
    for index, start_s in enumerate((0, 40, 80)):
        assert dead(node, start_s) == []
        inject(node, Kind.HANG, ClusterId(1, index), start_s * SECOND, duration_s=2)
    assert dead(node, 10_000) == WHOLE_CARD
    assert "stc smi -r -i 1" in read_health(read_cluster(node, TARGET), 10_000 * SECOND).problem
    reset_card(node, 1)
    assert dead(node, 10_000) == []


def test_failures_far_apart_and_repeats_of_one_failure_are_no_cause_for_quarantine(node):
    for start_s in (0, 1, 2, 3, 60, 120, 180):
        inject(node, Kind.LOST, 1, start_s * SECOND, duration_s=2)
    assert dead(node, 1000) == []


def test_a_shorter_repeat_does_not_end_a_fault_early(node):
    inject(node, Kind.OVERHEAT, 1, 0)
    inject(node, Kind.OVERHEAT, 1, SECOND, duration_s=1)
    assert dead(node, 1000) == WHOLE_CARD


def test_clearing_a_cluster_leaves_its_neighbours_and_its_card_s_faults(node):
    inject(node, Kind.HANG, 0, 0)
    inject(node, Kind.LOST, 1, 0)
    for cluster_id in (ClusterId(0, 1), TARGET):
        clear(node, cluster_id, 5 * SECOND)
    assert dead(node, 100) == [0, 2, 3, *WHOLE_CARD]


def test_making_the_cards_again_keeps_their_faults(node):
    inject(node, Kind.ECC_UNCORRECTABLE, TARGET, 0)
    create_cards(node, 2)
    assert dead(node, 1) == [6]


def test_a_reader_sees_every_change(node):
    reader = HealthReader(read_cluster(node, TARGET))
    for _ in range(20):
        inject(node, Kind.ECC_UNCORRECTABLE, TARGET, 0)
        assert reader.at(1).problem
        reset_card(node, 1)
        assert not reader.at(1).problem


@pytest.mark.parametrize("rubbish", ["", "[]", '{"version": 1}', '{"version": 1, "faults": [7]}'])
def test_a_broken_record_stops_its_cluster_alone_until_a_reset(node, rubbish):
    (read_cluster(node, TARGET).folder / FAULTS_FILE).write_text(rubbish)
    assert dead(node, 0) == [6]
    reset_card(node, 1)
    assert dead(node, 0) == []


@pytest.mark.parametrize(
    ("kind", "target", "options", "message"),
    [
        (Kind.LOST, TARGET, {}, "takes a whole card"),
        (Kind.ECC_UNCORRECTABLE, TARGET, {"duration_s": 1}, "takes no duration"),
        (Kind.HANG, TARGET, {"duration_s": float("nan")}, "positive number of seconds"),
        (Kind.HANG, TARGET, {"count": 2}, "only for ecc-correctable"),
        (Kind.HANG, 2, {}, "there is no card 2 .* it has 0, 1"),
    ],
)
def test_a_fault_that_makes_no_sense_is_refused(node, kind, target, options, message):
    with pytest.raises(NpuError, match=message):
        inject(node, kind, target, 0, **options)
    assert dead(node, 5) == []
