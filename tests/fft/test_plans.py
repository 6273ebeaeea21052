"""Transforms as work on the card: their plans, memory and threads."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.fft.plans import MAX_PLANS, plans
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import MIB, STCP920
from tests.support.onnx_models import normal, relative_error

pytestmark = pytest.mark.slow


def free_bytes():
    gc.collect()
    return sum(cluster.free_bytes() for cluster in held_clusters(os.environ))


def assert_right(x, y=None):
    y = npu.fft.fft(x) if y is None else y
    assert relative_error(y.view(np.float32), np.fft.fft(x).view(np.float32)) < 2e-6


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_bits_do_not_depend_on_the_threads(precision):
    x = normal(64, 2048)
    one, three = (npu.fft.fft(x, workers=n, precision=precision) for n in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_callers_share_a_plan_but_not_their_results():
    batches = list(normal(16, 8, 256))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(npu.fft.fft, batches))
    assert_right(np.array(batches), np.array(results))


def test_only_the_latest_plans_hold_ddr(use_card):
    use_card(STCP920)
    at_first = free_bytes()
    for batch in range(1, MAX_PLANS + 3):
        assert_right(normal(batch, 4))
    with_plans = free_bytes()
    assert_right(normal(MAX_PLANS + 2, 4))
    assert free_bytes() == with_plans < at_first
    assert len(plans._plans) == MAX_PLANS
    plans.clear()
    assert free_bytes() == at_first


def test_a_plan_is_not_reused_on_another_embedded_card(tmp_path_factory, monkeypatch):
    monkeypatch.delenv("STC_STATE_DIR")
    for _ in range(2):
        monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("embedded")))
        at_first = free_bytes()
        assert_right(normal(2, 4))
        assert free_bytes() < at_first


def test_old_plans_make_room_on_a_full_card(use_card):
    use_card(replace(STCP920, ddr_bytes=MIB))
    for batch in (800, 801, 802):
        assert_right(normal(batch, 64))
    with pytest.raises(npu.NpuError, match="DDR"):
        npu.fft.fft(normal(2000, 64))


def test_a_plan_does_not_outlive_the_choice_of_clusters(monkeypatch):
    assert_right(normal(4))
    monkeypatch.setenv("STC_SET_DEVICES", "99")
    with pytest.raises(npu.NpuError, match="STC_SET_DEVICES names"):
        npu.fft.fft(normal(4))
