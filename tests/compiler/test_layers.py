"""Einsum, attention and the normalisations on symbolic lengths, against ONNX Runtime."""

import numpy as np
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.operator_checks import Choices, agree

SIZES = dict(zip("abcdE", (2, 3, 4, 5, 6), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_einsum(seed):
    random, m = Choices(seed), ModelBuilder()
    hidden = random.one_of("", "...")
    terms = [
        "".join(random.one_of(*SIZES) for _ in range(random.integers(1, 4)))
        for _ in range(random.integers(1, 3))
    ]
    result = "".join(x for x in dict.fromkeys("".join(terms)[::-1]) if random.integers(0, 1))
    equation = ", ".join(hidden + term for term in terms) + random.one_of("", f"->{hidden}{result}")
    feeds = {}
    for number, term in enumerate(terms):
        outer = [random.one_of(1, 3)] if hidden else []
        name = m.input(f"x{number}", [*outer, *(random.one_of(x, SIZES[x]) for x in term)])
        feeds[name] = normal(*outer, *map(SIZES.get, term), seed=number)
    (y,) = npu.InferenceSession(
        npu.compile(m.build(m.Einsum(*feeds, equation=equation)), precision="fp32")
    ).run(None, feeds)
    np.testing.assert_allclose(y, np.einsum(equation, *feeds.values()), 1e-4, 1e-4, strict=True)


def test_einsum_of_real_size():
    m = ModelBuilder()
    q, k = (m.input(name, ["batch", "n", 8, 64]) for name in "qk")
    feeds = {"q": normal(2, 200, 8, 64), "k": normal(2, 200, 8, 64, seed=1)}
    agree(m.build(m.Einsum(q, k, equation="bqhd,bkhd->bhqk")), feeds, precision="fp16")


@pytest.mark.parametrize("equation", ["ij,jk", "ij->k", "ij->ii", "i", "i.j", "ii"])
def test_a_wrong_equation_is_refused(equation):
    m = ModelBuilder()
    with pytest.raises(npu.NpuError, match="Einsum"):
        npu.compile(m.build(m.Einsum(m.input("x", [2, 3]), equation=equation)))


@pytest.mark.parametrize("opset", [23, 24])
def test_grouped_attention_with_a_cache_is_one_program(opset):
    m = ModelBuilder(opset)
    q, k, v = (
        m.input(x, ["batch", "n", width]) for x, width in zip("qkv", (64, 32, 32), strict=True)
    )
    past = [m.input(name, ["batch", 2, "past", 16]) for name in ("keys", "values")]
    angles = normal(200, 8)
    turn = np.cos(angles), np.sin(angles), m.input("at", ["batch", "n"], np.int64)
    q = m.RotaryEmbedding(q, *turn, num_heads=4)
    model = m.build(
        *m.Attention(q, k, v, "", *past, q_num_heads=4, kv_num_heads=2, is_causal=1, outputs=3)
    )

    def feeds(count, before):
        shapes = {"q": (count, 64), "k": (count, 32), "v": (count, 32)}
        shapes |= dict.fromkeys(("keys", "values"), (2, before, 16))
        floats = {x: normal(2, *shape, seed=n) for n, (x, shape) in enumerate(shapes.items())}
        return floats | {"at": np.tile(np.arange(before, before + count), (2, 1))}

    assert npu.compile(model).graph.is_straight_line
    agree(model, feeds(70, 0), feeds(1, 70), feeds(3, 5), precision="fp16")


LAYERS = {
    "instance": (7, lambda m, x: m.InstanceNormalization(x, normal(8), normal(8, seed=1))),
    "group": (21, lambda m, x: m.GroupNormalization(x, normal(8), normal(8), num_groups=2)),
    "rms": (23, lambda m, x: m.RMSNormalization(x, normal(1, 1), axis=2)),
    "local": (7, lambda m, x: m.LRN(x, size=5, alpha=0.3)),
    "lp": (7, lambda m, x: m.LpNormalization(x, axis=1)),
    "mean_variance": (9, lambda m, x: m.MeanVarianceNormalization(x)),
    "log_softmax": (11, lambda m, x: m.LogSoftmax(m.Round(x), axis=2)),
    "to_space": (11, lambda m, x: m.DepthToSpace(x, blocksize=2, mode="CRD")),
    "to_depth": (7, lambda m, x: m.SpaceToDepth(x, blocksize=2)),
    "crop": (18, lambda m, x: m.CenterCropPad(x, [9, 9], axes=[2, 3])),
    "activations": (18, lambda m, x: m.Mean(m.Mish(x), m.Selu(x), m.Softsign(x), m.Shrink(x))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_any_image_in_one_program(name):
    opset, write = LAYERS[name]
    m = ModelBuilder(opset)
    model = m.build(write(m, m.input("x", ["batch", 8, "h", "w"])))
    assert npu.compile(model).graph.is_straight_line
    agree(model, {"x": normal(2, 8, 4, 6)}, {"x": normal(1, 8, 120, 150)}, precision="fp16")


def test_determinants_that_need_pivots_or_are_zero():
    m, x = ModelBuilder(), normal(4, 7, 7)
    x[0, 0, 0] = x[1, :, 2] = 0
    agree(m.build(m.Det(m.input("x", ["batch", "n", "n"]))), {"x": x}, {"x": x[:, :1, :1]})
