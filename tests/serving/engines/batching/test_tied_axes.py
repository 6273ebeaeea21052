"""Requests whose axes of one name differ, through the daemon."""

import asyncio
import threading

import pytest
from tritonclient.utils import InferenceServerException

import npu
from npu.runtime.programs.weightless import WeightlessModel
from tests.support.daemons import serve, triton_inputs
from tests.support.onnx_models import assert_close, oracle
from tests.support.serving.rig import put_model, running_server
from tests.support.tied_axes import scorer, scorer_feeds


def check(outputs, feeds):
    assert_close(list(outputs), oracle(scorer(), feeds))


@pytest.mark.anyio
async def test_they_are_never_joined_while_the_others_still_are(tmp_path):
    """All rows here have one shape, so joining any that differ would pair them wrongly."""
    put_model(tmp_path, "m", scorer())
    batches = [(2, 1), (1, 1), (2, 1), (1, 2), (1, 1), (1, 2)]
    requests = [scorer_feeds((q, 3), (k, 3), seed) for seed, (q, k) in enumerate(batches)]
    async with running_server(tmp_path) as rig, asyncio.timeout(60):
        rounds = 0
        while sum(rig.batches("m").values()) == rounds * len(requests):
            results = await asyncio.gather(*(rig.infer("m", feeds) for feeds in requests))
            for outputs, feeds in zip(results, requests, strict=True):
                check(outputs.values(), feeds)
            rounds += 1
        assert max(rig.batches("m")) == 2


@pytest.mark.anyio
async def test_nothing_is_loaded_or_compiled_for_them_on_the_event_loop(tmp_path, monkeypatch):
    put_model(tmp_path, "m", scorer())
    threads = []

    def noting(function):
        return lambda *arguments: threads.append(threading.current_thread()) or function(*arguments)

    async with running_server(tmp_path) as rig:
        monkeypatch.setattr(WeightlessModel, "of", noting(WeightlessModel.of))
        monkeypatch.setattr(WeightlessModel, "make_program", noting(WeightlessModel.make_program))
        for _ in range(2):
            await rig.infer("m", scorer_feeds(keys=(1, 5)))
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def test_a_real_daemon_answers_them_from_onnx_and_stcm_files(tmp_path):
    put_model(tmp_path, "onnx", scorer())
    (tmp_path / "stcm" / "1").mkdir(parents=True)
    npu.compile(scorer()).save(tmp_path / "stcm" / "1" / "model.stcm")
    feeds, impossible = scorer_feeds((2, 3), (1, 5)), scorer_feeds((2, 3), (3, 3))
    with serve("--model-repository", tmp_path) as daemon:
        for name in ("onnx", "stcm"):
            check([daemon.client.infer(name, triton_inputs(feeds)).as_numpy("scores:0")], feeds)
            with pytest.raises(InferenceServerException, match=r'INVALID_ARG.*axis "batch" is 2'):
                daemon.client.infer(name, triton_inputs(impossible))
