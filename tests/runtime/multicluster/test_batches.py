"""Batches that are split across clusters."""

import numpy as np
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, assert_close, embedding, normal, oracle
from tests.support.small_ddr import have_run, kill, reserved_bytes, rows, tower


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(("count", "used"), [(0, 0), (1, 1), (3, 3), (4, 4), (11, 4)])
def test_each_cluster_takes_some_rows(node, threads, count, used):
    model, feeds = tower(2), rows(count)
    outputs = npu.InferenceSession(model, threads=threads, clusters=4).run(None, feeds)
    assert have_run(node) == [index < used for index in range(4)]
    assert reserved_bytes(node) == [0] * 4
    assert_close(outputs, oracle(model, feeds))
    np.testing.assert_array_equal(outputs, npu.InferenceSession(model).run(None, feeds))


def test_a_batch_that_is_too_large_for_one_cluster_fits_four(node):
    model, feeds = tower(1), rows(800)
    with pytest.raises(npu.NpuError, match="clusters=N"):
        npu.InferenceSession(model).run(None, feeds)
    assert_close(npu.InferenceSession(model, clusters=4).run(None, feeds), oracle(model, feeds))


def test_the_share_of_a_dead_cluster_goes_to_another(node):
    session = npu.InferenceSession(tower(2), clusters=4)
    kill(node, 1)
    assert_close(session.run(None, rows(8)), oracle(tower(2), rows(8)))
    assert have_run(node) == [True, False, True, True]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_bad_row_is_reported_as_on_one_cluster(threads):
    session = npu.InferenceSession(embedding(), threads=threads, clusters=4)
    with pytest.raises(npu.NpuError, match='"lookup": index 99 is out of range'):
        session.run(None, {"ids": [1, 2, 99, 3]})
    feeds = {"ids": np.arange(4)}
    assert_close(session.run(None, feeds), oracle(embedding(), feeds))


@pytest.mark.parametrize(
    ("batch", "reason"), [("batch", '"across" may mix its rows'), (8, "is not of a free length")]
)
def test_a_batch_that_cannot_be_split_stays_whole_with_a_warning(node, caplog, batch, reason):
    m = ModelBuilder()
    model = m.build(m.Softmax(m.input("x", [batch, 5]), axis=0, name="across"))
    feeds = {"x": normal(8, 5)}
    assert_close(npu.InferenceSession(model, clusters=4).run(None, feeds), oracle(model, feeds))
    assert reason in caplog.text
    assert have_run(node) == [True, False, False, False]


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", True, None, 5])
def test_a_wrong_number_of_clusters_is_explained(count):
    complaint = "holds only 4" if count == 5 else "clusters must be a positive number"
    with pytest.raises(npu.NpuError, match=complaint):
        npu.InferenceSession(embedding(), clusters=count)
