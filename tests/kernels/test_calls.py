import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import npu
from npu import host
from npu.kernels import kernel
from tests.support.kernel_examples import in_l1, matmul, softmax, vector_add
from tests.support.onnx_models import normal, relative_error

EXECUTORS = ("jit", "reference")


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "tolerance"),
    [
        (300, 600, 530, np.float16, 5e-4),
        (1, 3, 5, np.float32, 1e-6),
        (64, 512, 64, np.float32, 1e-6),
    ],
)
def test_the_matmul_is_right(executor, rows, depth, columns, dtype, tolerance):
    a, b = normal(rows, depth).astype(dtype), normal(depth, columns, seed=1).astype(dtype)
    product = matmul(a, b, executor=executor)
    assert product.dtype == dtype
    assert relative_error(product.astype(float), a.astype(float) @ b.astype(float)) < tolerance


def test_the_matmuls_profile_shows_dma_during_most_of_the_mmes_work(tmp_path):
    a, b = normal(256, 2048).astype(np.float16), normal(2048, 512).astype(np.float16)
    matmul.profile(a, b).dump(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    def spans(*words):
        own = (x for x in events if x["ph"] == "X" and all(w in json.dumps(x) for w in words))
        return [(x["ts"], x["ts"] + x["dur"]) for x in own]

    products, fetches = spans("matmul 256x256 by 256x64", "matmul.py:"), spans("from DDR to LLB")
    assert len(products) == 8 * 8
    together = sum(max(min(b, d) - max(a, c), 0) for a, b in products for c, d in fetches)
    # Only the last of the eight slabs has no other to fetch meanwhile.
    assert together / sum(end - start for start, end in products) == pytest.approx(7 / 8, abs=0.01)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_vector_add_and_softmax_are_right(executor):
    for shape, dtype in [((140_001,), np.float32), ((3, 5), np.int16), ((0, 4), np.float32)]:
        x, y = (normal(*shape, seed=seed, scale=9).astype(dtype) for seed in (0, 1))
        np.testing.assert_array_equal(vector_add(x, y, executor=executor), x + y, strict=True)
    x = normal(3, 50, 37, scale=30)
    powers = np.exp((x - x.max(-1, keepdims=True)).astype(float) / 2)
    shares = softmax(x, temperature=2, executor=executor)
    np.testing.assert_allclose(shares, powers / powers.sum(-1, keepdims=True), atol=1e-6)


def test_tensors_stay_on_their_device_and_launches_chain():
    x = host.to_device(normal(4, 9), device=2)
    with host.Stream() as stream:
        total = stream.launch(vector_add, stream.launch(softmax, x), np.ones((4, 9), np.float32))
    assert total.result().device.id == 2
    np.testing.assert_allclose(total.result().numpy().sum(1), 10, rtol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: np.where(a > b, np.tanh(a), 1 - b) / 3,
        lambda a, b: (a - a.mean(axis=0, keepdims=True)) * np.max(b, axis=0, keepdims=True),
        lambda a, b: np.clip(a, -0.5, b[:, :1]) ** 2 + np.float32(2) * abs(b[0]),
        lambda a, b: ((a * 9).astype(np.int32) << 2 ^ 5).astype(np.float32),
        lambda a, b: ((a != b) & ~(a <= 0) | np.isnan(np.sqrt(b))).astype(np.float32),
        lambda a, b: a.sum(keepdims=True) + np.square(b[::-1, None][:, 0]),
    ],
)
def test_expressions_mean_what_they_do_in_numpy(formula):
    def compute(k, a, b, out):
        out[...] = formula(a, b)

    a, b = normal(5, 7), normal(5, 7, seed=1)
    with np.errstate(invalid="ignore"):
        expected = formula(a, b)
    for executor in EXECUTORS:
        np.testing.assert_allclose(in_l1(compute)(a, b, executor=executor), expected, atol=1e-5)


def test_a_result_may_replace_its_operand():
    def compute(k, x, out):
        x[1:] += x[:-1]
        x[...] = x.T
        x *= 2
        out[...] = x

    x, expected = normal(6, 6), np.empty((6, 6), np.float32)
    compute(None, x.copy(), expected)
    for executor in EXECUTORS:
        np.testing.assert_array_equal(in_l1(compute)(x, executor=executor), expected)


@settings(max_examples=60)
@given(arrays.basic_indices((4, 5, 6), allow_newaxis=True))
def test_slices_are_numpys(key):
    x = normal(4, 5, 6)
    sliced = in_l1(lambda k, x, out: k.copy(out, x[key]), outputs=lambda _: (x[key].shape, x.dtype))
    np.testing.assert_array_equal(sliced(x, executor="reference"), x[key])


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_mme_multiplies_bytes(executor):
    def compute(k, a, quads, out):
        sums = k.im(out.shape, "int32")
        k.matmul(sums, a, quads)
        out[...] = sums

    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (5, 12), np.uint8), rng.integers(-128, 128, (12, 64), np.int8)
    multiply = in_l1(compute, outputs=lambda a, b: ((5, 64), "int32"))
    product = multiply(a, b.reshape(3, 4, 64).transpose(0, 2, 1), executor=executor)
    np.testing.assert_array_equal(product, a.astype(np.int32) @ b)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_prints_show_each_memory_as_it_was_then_in_the_order_of_the_run(executor, capsys):
    @kernel(npcs=2)
    def talk(k, x, out):
        staged, near = k.llb(x.shape, x.dtype)[k.npc], k.l1(2, x.dtype)
        k.print("ddr", x[k.npc])
        k.dma(staged, x[k.npc])
        k.barrier()
        k.copy(near, staged)
        k.print(near, staged, near.sum())
        near += 10
        with k.when(k.npc == 1):
            k.print("then", near)
        k.dma(out[k.npc], staged)

    x = np.int32([[1, 2], [3, 4]])
    np.testing.assert_array_equal(talk(x, executor=executor), x)
    assert capsys.readouterr().out.splitlines() == [
        "npc 0: ddr [1 2]",
        "npc 1: ddr [3 4]",
        "npc 0: [1 2] [1 2] [3]",
        "npc 1: [3 4] [3 4] [7]",
        "npc 1: then [13 14]",
    ]


def test_attributes_may_decide_the_outputs_and_there_may_be_no_input():
    @kernel(npcs=1, outputs=lambda *, size: [(size, "int64"), ((), "bool")])
    def fill(k, many, one, *, size=3, value):
        for out, number in ((many, value), (one, True)):
            near, staged = k.l1(out.shape, out.dtype), k.llb(out.shape, out.dtype)
            near[...] = number
            k.copy(staged, near)
            k.barrier()
            k.dma(out, staged)

    assert [x.tolist() for x in fill(value=7)] == [[7, 7, 7], True]
    assert fill(value=-1, size=[1, 2])[0].tolist() == [[-1, -1]]
    with pytest.raises(npu.NpuError, match=r"missing a required.*'value'"):
        fill()
