"""A daemon with little memory refuses what is too large, and goes on serving."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from npu.hardware.spec import MIB
from tests.support.daemons import serve, wait_until
from tests.support.serving import models
from tests.support.serving.models import TABLE
from tests.support.serving.rig import put_model

pytestmark = pytest.mark.slow

LIMIT = f"--memory-limit={600 * MIB}"


def table_of(size_mib, seed=0):
    table = np.random.default_rng(seed).random((size_mib, MIB // 4), np.float32)
    graph = f"table (int64[1] ids) => (float[1,{MIB // 4}] rows) {{ rows = Gather (table, ids) }}"
    return models.model(graph, table=table)


def assert_serves(daemon):
    np.testing.assert_array_equal(
        daemon.infer("lookup", {"ids": np.array([2])})["rows"], TABLE[2:3]
    )


def test_a_model_that_is_too_large_fails_to_load(tmp_path):
    put_model(tmp_path, "lookup", models.lookup())
    put_model(tmp_path, "huge", table_of(600))
    options = ("--model-repository", tmp_path, "--model-control=explicit", "--load-model=lookup")
    with serve(*options, LIMIT) as daemon:
        with pytest.raises(InferenceServerException, match="of host memory"):
            daemon.client.load_model("huge")
        (entry,) = (x for x in daemon.client.get_model_repository_index().models if x.reason)
        assert entry.name == "huge"
        assert_serves(daemon)


def test_a_run_that_can_never_fit_is_told_so(tmp_path):
    with serve(*models.save(tmp_path, models.lookup(), models.cube()), LIMIT) as daemon:
        with pytest.raises(InferenceServerException, match="raise its memory limit") as caught:
            daemon.infer("cube", {"row": np.zeros((1, 12000), np.float32)})
        assert caught.value.status() == "StatusCode.RESOURCE_EXHAUSTED"
        assert_serves(daemon)
        wait_until(lambda: daemon.metric("stc_serving_memory_reserved_bytes", use="models") < MIB)


def test_models_that_are_loaded_on_demand_are_evicted_for_host_memory(tmp_path):
    tables = {f"m{seed}": table_of(100, seed) for seed in range(5)}
    for name, model in tables.items():
        put_model(tmp_path, name, model)
    with serve("--model-repository", tmp_path, "--model-control=on-demand", LIMIT) as daemon:
        for name, model in tables.items():
            row = daemon.infer(name, {"ids": np.array([0])})["rows"]
            assert row.tobytes() == model.graph.initializer[0].raw_data[:MIB]
        assert not daemon.client.is_model_ready("m0")
