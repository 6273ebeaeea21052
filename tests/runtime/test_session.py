import gc
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import npu
from npu.hardware.spec import MIB, STCP920
from npu.runtime.programs import cache as programs
from tests.support.cards import usage
from tests.support.onnx_models import (
    ModelBuilder,
    assert_close,
    embedding,
    normal,
    oracle,
    small_classifier,
)

IMAGES = normal(2, 3, 8, 8)


@pytest.fixture(scope="module")
def session():
    return npu.InferenceSession(small_classifier())


def dense(size):
    m = ModelBuilder()
    return m.build(m.MatMul(m.input("x", ["n", size]), normal(size, size, scale=size**-0.5)))


def test_inputs_and_outputs_are_described_as_in_onnxruntime(session):
    described = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    assert described == [
        ("x", "tensor(float)", ["batch", 3, 8, 8]),
        ("y:0", "tensor(float)", ["batch", 10]),
    ]


def test_a_model_may_be_a_path_bytes_or_a_proto_with_its_data_in_another_file(tmp_path):
    model = small_classifier()
    expected = oracle(model, {"x": IMAGES})
    path = tmp_path / "模型 1.onnx"
    onnx.save(small_classifier(), path, save_as_external_data=True, location="w", size_threshold=0)
    for source in (model, model.SerializeToString(), path, str(path)):
        assert_close(npu.InferenceSession(source).run(None, {"x": IMAGES}), expected)
    with pytest.raises(npu.NpuError, match="its data is in another file"):
        npu.InferenceSession(path.read_bytes())
    (tmp_path / "w").unlink()
    with pytest.raises(npu.NpuError, match="cannot read its external data"):
        npu.InferenceSession(path)


def test_outputs_come_in_the_order_asked_for_and_belong_to_the_caller():
    m = ModelBuilder()
    x = m.input("x", [2])
    session = npu.InferenceSession(m.build(m.Neg(x, name="a"), m.Abs(x, name="b")))
    first = session.run(["b:0", "a:0"], {"x": [1, -2]})
    session.run(None, {"x": [5, 5]})
    assert [each.tolist() for each in first] == [[1, 2], [-1, 2]]


def test_a_strided_input_is_read_as_it_looks(session):
    flipped = IMAGES[::-1].transpose(0, 1, 3, 2)
    results = [session.run(None, {"x": x}) for x in (flipped, flipped.copy())]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("outputs", "feeds", "message"),
    [
        (None, {"X": IMAGES}, 'unknown input "X": the model takes "x"'),
        (None, {}, 'missing input "x": the model takes "x"'),
        (["z"], {"x": IMAGES}, 'unknown output "z": the model gives "y:0"'),
        (None, {"x": IMAGES.astype(np.float64)}, "expected FP32 [batch,3,8,8], got FP64 [2,3,8,8]"),
        (None, {"x": IMAGES[:, :2]}, "expected FP32 [batch,3,8,8], got FP32 [2,2,8,8]"),
        (None, {"x": IMAGES[0]}, "expected FP32 [batch,3,8,8], got FP32 [3,8,8]"),
        (None, {"x": "picture"}, "expected FP32 [batch,3,8,8], got STRING []"),
    ],
)
def test_a_wrong_request_says_what_was_expected(session, outputs, feeds, message):
    with pytest.raises(npu.NpuError) as caught:
        session.run(outputs, feeds)
    assert str(caught.value).endswith(message)


def test_a_shape_that_a_node_cannot_take_names_the_node():
    m = ModelBuilder()
    session = npu.InferenceSession(m.build(m.Reshape(m.input("x", ["n"]), [-1, 2], name="pairs")))
    with pytest.raises(npu.NpuError, match='cannot take n=5: node "pairs": cannot reshape'):
        session.run(None, {"x": normal(5)})


def test_an_index_out_of_range_is_named_and_the_next_run_works():
    session = npu.InferenceSession(embedding())
    with pytest.raises(npu.NpuError) as caught:
        session.run(None, {"ids": [3, 10]})
    assert str(caught.value) == 'node "lookup": index 10 is out of range: expected -10 to 9'
    feeds = {"ids": np.array([3, -1])}
    assert_close(session.run(None, feeds), oracle(embedding(), feeds))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, 'precision must be fp16, fp32 or int8, not "fp8"'),
        ({"threads": 0}, "threads must be a positive number"),
        ({"executor": "gpu"}, "executor must be jit or reference"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(npu.NpuError, match=message):
        npu.InferenceSession(embedding(), **options)


def test_many_threads_each_get_their_own_answers_from_two_models():
    models = [dense(256), dense(300)]
    sessions = [npu.InferenceSession(model) for model in models]
    requests = [(i % 2, {"x": normal(90 + i % 5, (256, 300)[i % 2], seed=i)}) for i in range(120)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda each: sessions[each[0]].run(None, each[1]), requests))
    for (number, feeds), result in zip(requests, together, strict=True):
        np.testing.assert_array_equal(result, sessions[number].run(None, feeds))


def test_more_shapes_than_the_cache_holds_all_work(monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 2)
    session = npu.InferenceSession(embedding())
    for length in (1, 2, 3, 1, 4, 2):
        assert session.run(None, {"ids": [0] * length})[0].shape == (length, 4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_session_works_in_a_forked_child():
    session, feeds = npu.InferenceSession(dense(256), threads=2), {"x": normal(128, 256)}
    expected = session.run(None, feeds)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(session.run(None, feeds), expected)
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_card_counts_the_work_and_the_memory_until_the_session_goes(use_card):
    state_dir = use_card(STCP920)
    session = npu.InferenceSession(dense(512))
    assert usage(state_dir).reserved_bytes == 512 * 512 * 4
    session.run(None, {"x": normal(8, 512)})
    assert usage(state_dir).counters.macs == 8 * 512 * 512
    assert usage(state_dir).reserved_bytes == 512 * 512 * 4 + 2 * 8 * 512 * 4
    del session
    gc.collect()
    assert usage(state_dir).reserved_bytes == 0


def test_a_model_or_batch_too_large_for_ddr_is_refused_and_takes_nothing(use_card):
    state_dir = use_card(replace(STCP920, ddr_bytes=MIB))
    with pytest.raises(npu.NpuError, match="4 MiB needed for the model's weights"):
        npu.InferenceSession(dense(1024))
    assert usage(state_dir).reserved_bytes == 0
    session = npu.InferenceSession(dense(64))
    with pytest.raises(npu.NpuError, match="too large for a cluster's 1 MiB of DDR"):
        session.run(None, {"x": normal(4096, 64)})
    assert session.run(None, {"x": normal(4, 64)})[0].shape == (4, 64)


def test_without_a_state_folder_the_embedded_card_is_used(tmp_path):
    onnx.save(embedding(), tmp_path / "m.onnx")
    script = "import npu; print(npu.InferenceSession('m.onnx').run(None, {'ids': [1]})[0].shape)"
    environ = {"TMPDIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environ)
    assert printed == b"(1, 4)\n"
