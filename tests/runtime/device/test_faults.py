"""What faults do to runs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npu
from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.health import read_health
from npu.hardware.faults.injection import HealthPolicy, clear, inject, reset_card, write_policy
from npu.hardware.faults.records import TRAITS, Kind
from npu.hardware.ids import ClusterId
from npu.hardware.spec import STCP920
from npu.hardware.state.node import read_cluster
from npu.hardware.state.usage import read_usage
from npu.isa.status import Status
from npu.runtime.device.watchdog import watchdog
from npu.runtime.load import load_model
from tests.support.daemons import wait_until
from tests.support.onnx_models import embedding

FEEDS = {"ids": np.array([1, 2])}


@pytest.fixture
def node(use_card):
    state_dir = use_card(STCP920)
    write_policy(state_dir, HealthPolicy(hold_s=0, ecc_threshold=1))
    return state_dir


@pytest.mark.parametrize("kind", Kind)
def test_work_on_a_faulty_card_fails_with_a_typed_error_and_resumes_after_recovery(node, kind):
    session = npu.InferenceSession(embedding())
    expected = session.run(None, FEEDS)
    inject(node, kind, 0, time.time_ns())
    with pytest.raises(
        npu.CardFaultError, match=f"cluster 0 of card 0 is dead: {TRAITS[kind].symptom}"
    ):
        session.run(None, FEEDS)
    if TRAITS[kind].needs_reset:
        reset_card(node, 0)
    else:
        clear(node, 0, time.time_ns())
    np.testing.assert_array_equal(session.run(None, FEEDS), expected)


def test_runs_go_to_the_clusters_that_still_work(node):
    session = npu.InferenceSession(embedding())
    for index in (0, 1, 3):
        inject(node, Kind.ECC_UNCORRECTABLE, ClusterId(0, index), time.time_ns())
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda _: session.run(None, FEEDS), range(40)))) == 40
    usages = [read_usage(read_cluster(node, ClusterId(0, index)), 0) for index in range(4)]
    assert [each.counters.instructions > 0 for each in usages] == [False, False, True, False]


@pytest.mark.parametrize(
    ("faults", "quick"),
    [
        ([], True),
        ([Kind.HANG], False),
        ([Kind.ECC_UNCORRECTABLE], False),
        ([None, Kind.HANG], True),
    ],
)
def test_a_run_is_quick_only_on_a_cluster_with_no_fault(node, faults, quick):
    model, shapes = load_model(embedding()), {"ids": (2,)}
    model.prepare(shapes)
    in_an_hour_ns = time.time_ns() + 3600 * 10**9  # So that no hang is noticed during the test.
    for index, kind in enumerate(faults):
        if kind:
            start_ns = in_an_hour_ns if kind is Kind.HANG else time.time_ns()
            inject(node, kind, ClusterId(0, index), start_ns)
    assert model.is_quick(shapes, held_clusters(os.environ)[0]) is quick


def test_the_watchdog_stops_a_program_whose_cluster_dies_under_it(node):
    cluster = held_clusters({"STC_STATE_DIR": str(node)})[0]

    def endless_program(word):
        inject(node, Kind.LOST, 0, time.time_ns())
        wait_until(lambda: word.status is Status.CARD_FAULT)
        reset_card(node, 0)  # Too late for this run.

    with pytest.raises(npu.CardFaultError):
        watchdog.run(cluster, endless_program)


def test_bad_models_and_requests_never_change_health(node):
    session = npu.InferenceSession(embedding())
    for _ in range(10):
        with pytest.raises(npu.NpuError, match="out of range"):
            session.run(None, {"ids": np.array([99])})
        with pytest.raises(npu.NpuError, match="not an ONNX"):
            npu.InferenceSession(b"rubbish")
    assert read_health(read_cluster(node, ClusterId(0, 0)), time.time_ns()).problem is None
