"""What the daemon does about a model that overflows FP16."""

import asyncio
import threading

import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

from npu.errors import Fp16OverflowError, ModelError
from npu.runtime.programs.cache import ProgramCache
from npu.sources.policy import UNRESTRICTED
from serving.k8s.npu_model import NpuModel
from serving.repository.folder import Repository
from tests.support.daemons import serve
from tests.support.onnx_models import assert_close, oracle
from tests.support.overflowing import LARGE, SMALL, residual_network
from tests.support.serving.configs import parameters_text
from tests.support.serving.rig import put_model, running_server

COUNTER = "stc_serving_fp16_overflows_total"
FP16 = parameters_text(precision="fp16")


def test_each_model_is_repeated_refused_or_fixed_as_it_is_configured(tmp_path):
    root, model = tmp_path / "models", residual_network()
    put_model(root, "strict", model)
    put_model(root, "lenient", model, config=parameters_text(strict_fp16="false"))
    put_model(root, "fixed", model, config=parameters_text(keep_fp32="fix.txt"))
    (fix := root / "fixed" / "fix.txt").write_bytes(b"\xef\xbb\xbf# Why\r\nresidual\r\n")
    onnx.save(model, tmp_path / "given.onnx")
    arguments = ("--model-repository", root, "--cache-dir", tmp_path / "cache", "--strict-fp16")
    arguments += ("--precision", "fp16")
    with serve(tmp_path / "given.onnx", "--keep-fp32", fix, *arguments) as daemon:
        with pytest.raises(InferenceServerException, match='"residual" overflows FP16') as caught:
            daemon.infer("strict", LARGE)
        assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
        for name in ("lenient", "lenient", "fixed", "given"):
            assert_close(daemon.infer(name, LARGE).values(), oracle(model, LARGE), "fp16")
        counts = {"strict": 1, "lenient": 2, "fixed": 0, "given": 0}
        assert {name: daemon.metric(COUNTER, model=name) for name in counts} == counts


@pytest.mark.anyio
async def test_only_the_request_that_overflows_a_strict_batch_is_refused(tmp_path):
    config = f"{FP16} {parameters_text(strict_fp16='true')} dynamic_batching {{}}"
    put_model(tmp_path, "m", residual_network(), config=config)
    async with running_server(tmp_path) as rig:
        tasks = await rig.start(rig.infer("m", SMALL), rig.infer("m", LARGE))
        answer, refusal = await asyncio.gather(*tasks, return_exceptions=True)
        assert rig.metric(COUNTER, "m") == 1
    assert_close(answer.values(), oracle(residual_network(), SMALL), "fp16")
    assert isinstance(refusal, Fp16OverflowError)


@pytest.mark.anyio
async def test_an_overflow_changes_no_other_answer_and_compiles_off_the_loop(tmp_path, monkeypatch):
    model, get, threads = residual_network(), ProgramCache.get, set()

    def noting_thread(cache, variant):
        if not variant.half:
            threads.add(threading.current_thread())
        return get(cache, variant)

    monkeypatch.setattr(ProgramCache, "get", noting_thread)
    put_model(tmp_path, "m", model, config=f"{FP16} dynamic_batching {{}}")
    async with running_server(tmp_path) as rig:
        (before,) = (await rig.infer("m", SMALL)).values()
        tasks = await rig.start(rig.infer("m", SMALL), rig.infer("m", LARGE))
        beside, repeated = await asyncio.gather(*tasks)
        await rig.infer("m", LARGE)
        after = await rig.infer("m", SMALL)
        assert rig.metric(COUNTER, "m") == 2
    assert_close(repeated.values(), oracle(model, LARGE), "fp16")
    np.testing.assert_array_equal([*beside.values(), *after.values()], [before, before])
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("keep_fp32", "absent.txt", 'has no file "absent.txt"'),
        ("keep_fp32", "../fix.txt", "leads outside its folder"),
        ("strict_fp16", "maybe", "expected true or false"),
    ],
)
def test_a_wrong_parameter_is_explained(tmp_path, key, value, cause):
    put_model(tmp_path, "m", residual_network(), config=parameters_text(**{key: value}))
    with pytest.raises(ModelError, match=f"config.pbtxt:1.*{key}: .*{cause}"):
        Repository(tmp_path).read("m")


def test_an_npumodel_names_its_nodes_itself():
    spec = {"source": "builtin://digits", "keepFp32": ["a", "b"], "strictFp16": True}
    config = NpuModel("m", "uid", 1, spec, {}, False).model_spec(UNRESTRICTED).config
    assert (config.options.keep_fp32, config.options.strict_fp16) == (("a", "b"), True)
