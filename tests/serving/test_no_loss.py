"""A real daemon under load loses no request, whatever happens to its models and clusters."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.spec import STCP920
from tests.support.daemons import serve, triton_inputs, wait_until
from tests.support.serving import models
from tests.support.serving.rig import put_model
from tests.support.small_ddr import have_run

pytestmark = pytest.mark.slow


@contextmanager
def under_load(daemon, callers=6):
    """Callers that never retry, and check that each answer is theirs. Gives the versions seen."""
    stop, versions = threading.Event(), []

    def call(number):
        inputs = triton_inputs({"x": np.array([number], np.float32)})
        deadline = time.monotonic() + 300
        while not stop.is_set() and time.monotonic() < deadline:
            result = daemon.client.infer("m", inputs, request_id=str(number))
            reply = result.get_response()
            assert reply.id == str(number)
            assert result.as_numpy("y") == number * int(reply.model_version)
            versions.append(int(reply.model_version))

    with ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(call, number) for number in range(1, callers + 1)]
        try:
            yield versions
        finally:
            stop.set()
            for each in running:
                each.result()


def test_twenty_version_swaps_and_a_broken_one_lose_no_request(tmp_path, capfd):
    put_model(tmp_path, "m", models.times(1, "n"))
    flags = ("--model-control", "poll", "--poll-interval", "0.02")
    with serve("--model-repository", tmp_path, *flags) as daemon:
        with under_load(daemon) as versions:
            for version in range(2, 22):
                put_model(tmp_path, "m", models.times(version, "n"), version)
                wait_until(lambda version=version: version in versions[-50:])
            (tmp_path / "m/22").mkdir()
            (tmp_path / "m/22/model.onnx").write_text("half a model")
            wait_until(lambda: daemon.metric("stc_serving_model_loads_total", result="failed"))
            answered = len(versions)
            wait_until(lambda: len(versions) > answered + 50)
        assert versions[-1] == 21
        shutil.rmtree(tmp_path / "m")
        wait_until(lambda: not daemon.client.is_model_ready("m"))
        assert daemon.client.is_server_ready()
    log = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert any("not an ONNX" in entry["message"] for entry in log)


def slow_identity():
    """Enough work that runs go to threads, and so to both clusters."""
    graph = """m (float[n] x) => (float[n] y) {
        shape = Constant <value_ints=[512, 256, 1]> ()
        spread = Expand (x, shape)
        rows = Transpose (spread)
        means = MatMul (rows, weights)
        y = ReduceMax <axes=[1, 2], keepdims=0> (means)
    }"""
    return models.model(graph, weights=np.full((512, 512), 1 / 512, np.float32))


@pytest.mark.parametrize("kind", [Kind.ECC_UNCORRECTABLE, Kind.HANG])
def test_the_death_of_one_of_two_npc_clusters_loses_no_request(tmp_path, use_card, kind):
    node = use_card(STCP920)
    put_model(tmp_path, "m", slow_identity(), config="max_batch_size: 1")
    with (
        serve("--model-repository", tmp_path, STC_SET_DEVICES="0,1") as daemon,
        under_load(daemon) as versions,
    ):
        wait_until(lambda: have_run(node)[:2] == [True, True])
        inject(node, kind, ClusterId(0, 0), time.time_ns())
        answered = len(versions)
        wait_until(lambda: len(versions) > answered + 200)
        assert daemon.client.is_server_ready()
