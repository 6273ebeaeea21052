"""Models that take several clusters, in a real daemon."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml
from tritonclient.utils import InferenceServerException

import npu
from npu.hardware.faults.injection import reset_card
from npu.hardware.state.node import create_cards
from npu.sources.policy import UNRESTRICTED
from serving.k8s.npu_model import NpuModel
from serving.repository.folder import Repository
from tests.support.daemons import serve, triton_inputs, wait_until
from tests.support.manuals import code_blocks
from tests.support.serving.rig import put_model, running_server
from tests.support.small_ddr import SMALL_DDR, kill, reserved_bytes, rows, stall, tower, usages

LAYERS = {"deep": 8, "wide": 1}
((_, FOUR_CLUSTERS),) = code_blocks("models/npc-clusters.md", "protobuf")


@pytest.fixture(scope="module")
def answers():
    """Of each model, on one cluster of a card that has room for it."""
    sessions = {name: npu.InferenceSession(tower(layers)) for name, layers in LAYERS.items()}
    return lambda name, feeds: sessions[name].run(None, feeds)[0]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("cards")
    create_cards(state_dir, 1, SMALL_DDR)
    return state_dir


@pytest.fixture(scope="module")
def server(tmp_path_factory, node):
    root = tmp_path_factory.mktemp("models")
    put_model(root, "whole", tower())
    for name, layers in LAYERS.items():
        put_model(root, name, tower(layers), config=f"max_batch_size: 4\n{FOUR_CLUSTERS}")
    options = "--model-repository", root, "--model-control", "on-demand"
    with serve(*options, STC_STATE_DIR=str(node)) as daemon:
        yield daemon


def check(server, answers, name, feeds):
    np.testing.assert_array_equal(server.infer(name, feeds)["y:0"], answers(name, feeds))


def reached(node, index):
    """A condition: that a run has since ended its part on the cluster before this one."""
    before = usages(node)[index - 1].counters.macs
    return lambda: usages(node)[index - 1].counters.macs > before


def test_a_model_that_is_refused_by_itself_is_served_on_four_clusters(server, answers):
    with pytest.raises(InferenceServerException, match="clusters=N"):
        server.infer("whole", rows(1))
    check(server, answers, "deep", rows(3))


def test_a_batch_is_shared(server, answers, node):
    check(server, answers, "wide", rows(1))
    before = [each.counters.macs for each in usages(node)]
    check(server, answers, "wide", rows(4))
    assert all(now.counters.macs > then for now, then in zip(usages(node), before, strict=True))


def test_concurrent_requests_all_get_their_own_answers(server, answers):
    cases = [(name, rows(1 + seed % 4, seed)) for seed in range(40) for name in LAYERS]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda case: check(server, answers, *case), cases, timeout=60))


def test_a_cluster_that_dies_part_way_fails_only_the_model_that_needs_it(server, answers, node):
    for name in LAYERS:
        check(server, answers, name, rows(4))
    held = reserved_bytes(node)
    stall(node, 2)
    with ThreadPoolExecutor(1) as thread:
        is_there = reached(node, 2)
        request = thread.submit(server.infer, "deep", rows(4), client_timeout=60)
        wait_until(is_there)
        kill(node, 2)
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*cluster 2 .* is dead"):
            request.result(60)
    assert server.client.is_server_ready()
    assert [server.client.is_model_ready(name) for name in LAYERS] == [False, True]
    assert [server.metric("stc_serving_model_ready", model=name) for name in LAYERS] == [0, 1]
    check(server, answers, "wide", rows(4))

    reset_card(node, 0)
    check(server, answers, "deep", rows(4))
    assert server.client.is_model_ready("deep")
    assert reserved_bytes(node) == held


def test_a_request_that_is_cancelled_part_way_holds_up_no_other(server, answers, node):
    check(server, answers, "deep", rows(2))
    stall(node, 1)
    is_there, errors = reached(node, 1), []
    call = server.client.async_infer(
        "deep", triton_inputs(rows(2)), lambda result, error: errors.append((result, error))
    )
    wait_until(is_there)
    call.cancel()
    wait_until(lambda: server.metric("stc_serving_requests_total", outcome="cancelled") == 1)
    reset_card(node, 0)
    check(server, answers, "deep", rows(2, seed=1))
    assert "CANCELLED" in str(errors[0][1])


@pytest.mark.anyio
async def test_unloading_gives_back_every_part(tmp_path, use_card):
    node = use_card(SMALL_DDR)
    put_model(tmp_path, "m", tower(), config=f"max_batch_size: 1\n{FOUR_CLUSTERS}")
    async with running_server(tmp_path, clusters=4) as rig:
        (served,) = rig.registry.served()  # Kept, so that it is not the collector that frees it.
        kill(node, 3)
        with pytest.raises(npu.CardFaultError):
            await rig.infer("m", rows(1))
        assert all(reserved_bytes(node))
        await rig.registry.remove(served.name)
        assert reserved_bytes(node) == [0] * 4


@pytest.mark.parametrize("value", ["0", "-1", "two", "2.5", "", "٢"])
def test_a_wrong_parameter_is_explained(tmp_path, value):
    put_model(tmp_path, "m", tower(1), config=FOUR_CLUSTERS.replace("4", value))
    with pytest.raises(npu.NpuError, match=r"config.pbtxt:1.*clusters: expected a number"):
        Repository(tmp_path).read("m")


def test_an_npumodel_takes_clusters():
    ((_, text),) = code_blocks("models/npc-clusters.md", "yaml")
    model = NpuModel("m", "uid", 1, yaml.safe_load(text)["spec"], {}, False)
    assert model.model_spec(UNRESTRICTED).config.options.clusters == 4
