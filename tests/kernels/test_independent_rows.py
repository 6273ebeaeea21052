"""A false `independent_rows=True` is an error, so it cannot mix the rows of different callers."""

import os
from contextlib import closing

import numpy as np
import pytest

import npu
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.errors import KernelError
from npu.hardware.access.holder import held_clusters
from npu.memory_budget import MemoryBudget
from npu.runtime.load import load_model
from serving.engines.batching.batch import Batch
from serving.engines.batching.job import Job
from serving.telemetry.compilations import Compilations
from tests.support.kernel_examples import in_l1
from tests.support.onnx_models import ModelBuilder, normal


def compiled(compute, shape=("batch", 32), before=lambda m, x: x):
    m = ModelBuilder()
    model = m.build(m.Mine(before(m, m.input("x", shape)), domain="com.example"))
    kernel = in_l1(compute, operator="com.example.Mine", independent_rows=True)
    return npu.compile(model, "fp32", kernels=kernel)


def run(model, x):
    return npu.InferenceSession(model).run(None, {"x": x})[0]


def centre_columns(k, x, out):
    out[...] = x - x.max(axis=0, keepdims=True)


def centre_rows(k, x, out):
    out[...] = x - x.max(axis=1, keepdims=True)


def reverse_rows(k, x, out):
    k.copy(out, x[::-1])


def leak_one_element(k, x, out):
    k.copy(out, x)
    with k.when(x.shape[0] > 2):
        out[2, 5:6] = x[2, 5:6] + x[0, :1]


def keep_a_running_sum(k, x, out):
    total = k.l1(32)
    total[...] = 0
    for row in k.range(x.shape[0]):
        total[...] = total + x[row]
        k.copy(out[row], total)


def multiply_by_the_first_row(k, x, out):
    sums = k.im(x.shape)
    k.matmul(sums, x[:, :1], x[:1])
    out[...] = sums


def divide_by_the_batch_size(k, x, out):
    out[...] = x / x.shape[0]


def add_the_row_number(k, x, out):
    for row in k.range(x.shape[0]):
        out[row] = x[row] + row


@pytest.mark.parametrize(
    ("compute", "problem"),
    [
        (centre_columns, "row 0 .* several rows"),
        (reverse_rows, "row 0 .* row 2 of the inputs"),
        (leak_one_element, "row 2 .* several rows"),
        (keep_a_running_sum, "row 1 .* several rows"),
        (multiply_by_the_first_row, "row 1 .* several rows"),
    ],
)
def test_a_false_claim_is_rejected_for_several_rows_but_not_for_one(compute, problem):
    model = compiled(compute)
    assert run(model, normal(1, 32)).shape == (1, 32)
    with pytest.raises(KernelError, match=rf"\.py:\d+: .* independent_rows=True, but {problem}"):
        run(model, normal(3, 32))


@pytest.mark.parametrize("compute", [divide_by_the_batch_size, add_the_row_number])
def test_a_kernel_that_computes_with_the_batchs_size_is_not_batched(compute):
    assert keeps_rows_independent(compiled(centre_rows).graph)
    assert not keeps_rows_independent(compiled(compute).graph)


@pytest.mark.parametrize("rows", [2, 255, 300])
def test_a_true_claim_holds_for_any_number_of_rows(rows):
    x = normal(rows, 32)
    np.testing.assert_array_equal(run(compiled(centre_rows), x), x - x.max(1, keepdims=True))


def test_a_row_of_the_batch_may_span_several_of_the_kernels():
    def swap_pairs(k, x, out):
        k.copy(out.reshape(-1, 2, 16), x.reshape(-1, 2, 16)[:, ::-1])

    def halved(m, x):
        return m.Reshape(x, [-1, 16])

    x = normal(3, 32)
    expected = x.reshape(3, 2, 16)[:, ::-1].reshape(6, 16)
    np.testing.assert_array_equal(run(compiled(swap_pairs, before=halved), x), expected)
    with pytest.raises(KernelError, match="independent_rows"):
        run(compiled(reverse_rows, before=halved), x)


def test_the_daemon_runs_each_request_alone_if_the_claim_is_false():
    rows = [normal(1, 32, seed=seed) for seed in range(3)]
    jobs = [Job({"x": x}, ["mine0:0"], 1, 0, None) for x in rows]
    with closing(load_model(compiled(reverse_rows))) as model:
        batch = Batch(
            jobs, model, Compilations(), MemoryBudget(), on_finish=None, may_fail_over=True
        )
        batch.run(held_clusters(os.environ)[0])
    np.testing.assert_array_equal([each.outputs["mine0:0"] for each in batch.results], rows)
