"""ONNX Runtime's fused normalisations, activations, products and convolutions."""

import numpy as np
import pytest

import npu
from npu.errors import ModelError
from tests.support.contrib_operators import assert_alike, check, run, single
from tests.support.onnx_models import ModelBuilder, normal, oracle
from tests.support.operator_checks import Choices

X = normal(2, 3, 8), "b s 8"
GAMMA, BETA, BIAS = (normal(8, seed=seed) for seed in (1, 2, 3))


@pytest.mark.parametrize(
    ("op_type", "parameters"),
    [
        ("SkipLayerNormalization", [GAMMA]),
        ("SkipLayerNormalization", [GAMMA, BETA, BIAS]),
        ("SkipSimplifiedLayerNormalization", [GAMMA, BIAS]),
    ],
)
@pytest.mark.parametrize("skip", [(normal(2, 3, 8, seed=4), "b s 8"), (normal(3, 8), "s 8")])
def test_norms_with_a_residual(op_type, parameters, skip):
    check(*single(op_type, X, skip, *parameters, outputs=4, epsilon=0.1))


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_norms_in_the_default_domain_of_an_old_opset(op_type, axis):
    scale = normal(*X[0].shape[axis:], seed=1)
    check(*single(op_type, (X[0], "b 3 8"), scale, outputs=2, domain="", opset=11, axis=axis))


def test_an_fp16_norm_gives_fp16():
    halves = [(X[0].astype(np.float16), X[1])] * 2
    case = single("SkipLayerNormalization", *halves, GAMMA.astype(np.float16), outputs=(0, 3))
    check(*case, tolerance=5e-3)


IDS, SEGMENTS = (np.int32([[1, 4, 0], [2, 2, 3]]), "b s"), (np.int32([[0, 1, 1], [0, 0, 1]]), "b s")
MASK = np.int32([[1, 1, 1], [1, 0, 0]]), "b s"


@pytest.mark.parametrize(
    ("segments", "mask", "positions"),
    [(SEGMENTS, MASK, None), (None, None, (np.int32([[3, 0, 5]]), "1 s")), (None, MASK, IDS)],
)
def test_embeddings(segments, mask, positions):
    tables = normal(5, 8), normal(6, 8, seed=1), segments and normal(2, 8, seed=2)
    operands = IDS, segments, *tables, GAMMA, BETA, mask, positions
    check(*single("EmbedLayerNormalization", *operands, outputs=3))


def test_quantised_embeddings():
    c = Choices(0)
    values = [np.uint8(c.integers(0, 255, shape)) for shape in ((5, 8), (6, 8), (2, 8), 8, 8)]
    parameters = *np.float32([0.01, 0.02, 0.03, 0.004, 0.005]), *np.uint8(c.integers(90, 160, 5))
    case = single("QEmbedLayerNormalization", IDS, SEGMENTS, *values, MASK, *parameters, outputs=2)
    check(*case)


@pytest.mark.parametrize(
    ("op_type", "rest", "attributes"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", [BIAS], {}),
        ("FastGelu", [], {}),
        ("FastGelu", [BIAS], {}),
        ("QuickGelu", [], {}),
        ("QuickGelu", [], {"alpha": 1.0}),
    ],
)
def test_forms_of_gelu(op_type, rest, attributes):
    check(*single(op_type, X, *rest, **attributes))


@pytest.mark.parametrize("seed", range(6))
def test_fused_matmul(seed):
    c, operands, flags = Choices(seed), [], {}
    for letter, x in (("A", normal(2, 3, 4, 5)), ("B", normal(2, 3, 5, 6, seed=1))):
        flags |= {f"trans{letter}": c.one_of(0, 1), f"transBatch{letter}": c.one_of(0, 1)}
        x = x.swapaxes(2, 3) if flags[f"trans{letter}"] else x
        x = np.moveaxis(x, 2, 0) if flags[f"transBatch{letter}"] else x
        operands.append((x.copy(), " ".join(f"n{size}" for size in x.shape)))
    check(*single("FusedMatMul", *operands, alpha=c.one_of(1.0, 0.3), **flags))


@pytest.mark.parametrize("x", [X[0], np.abs(X[0]), -np.abs(X[0]), 0 * X[0]])
def test_dynamically_quantised_matmul(x):
    c = Choices(0)
    weights, zeros = np.int8(c.integers(-63, 63, (8, 8))), np.int8(c.integers(-3, 3, 8))
    check(*single("DynamicQuantizeMatMul", (x, X[1]), weights, np.abs(GAMMA) / 50, zeros, BIAS))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Tanh", {}),
        ("Softsign", {}),
        ("ThresholdedRelu", {"alpha": 0.4}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.2, "gamma": 0.7}),
    ],
)
def test_fused_gemm(activation, parameters):
    named = {f"activation_{name}": value for name, value in parameters.items()}
    operands = (normal(3, 5), "b 5"), normal(8, 5, seed=1), BIAS
    check(*single("FusedGemm", *operands, transB=1, alpha=0.5, activation=activation, **named))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_convolution(activation, parameters):
    operands = (normal(2, 4, 5, 5), "b 4 h w"), normal(8, 2, 3, 3, seed=1), BIAS
    residual = (normal(2, 8, 5, 5, seed=2), "b 8 h w") if activation in ("Relu", "Clip") else None
    settings = {"activation": activation, "activation_params": parameters}
    check(*single("FusedConv", *operands, residual, group=2, pads=[1] * 4, **settings))


IMAGE, FILTERS, SKIP = normal(2, 3, 3, 8), normal(8, 2, 2, 8, seed=1), normal(2, 8, seed=2)


def channels_last(m, op_type, x, *rest, **attributes):
    y = m.node(op_type, m.Transpose(x, perm=[0, 3, 1, 2]), *rest, **attributes)
    return m.Transpose(y, perm=[0, 2, 3, 1])


def silu_of_groups(m, x):
    y = channels_last(m, "GroupNormalization", x, GAMMA, BETA, num_groups=2)
    return m.Mul(y, m.Sigmoid(y))


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "unfused"),
    [
        ("BiasAdd", [X, BIAS, X], {}, lambda m: m.Identity(2 * X[0] + BIAS)),
        (
            "BiasSplitGelu",
            [X, BIAS],
            {},
            lambda m: m.Mul((X[0] + BIAS)[..., :4], m.Gelu((X[0] + BIAS)[..., 4:])),
        ),
        (
            "GemmFastGelu",
            [X, normal(8, 8), BIAS],
            {},
            lambda m: m.Gelu(X[0] @ normal(8, 8) + BIAS, approximate="tanh"),
        ),
        (
            "NhwcConv",
            [(IMAGE, "b h w 8"), FILTERS, BIAS],
            {},
            lambda m: channels_last(m, "Conv", IMAGE, np.moveaxis(FILTERS, 3, 1), BIAS),
        ),
        (
            "GroupNorm",
            [(IMAGE, "b h w 8"), GAMMA, BETA],
            {"groups": 2, "activation": 1},
            lambda m: silu_of_groups(m, IMAGE),
        ),
        (
            "SkipGroupNorm",
            [(IMAGE, "b h w 8"), GAMMA, BETA, (SKIP, "b 8"), BIAS],
            {"groups": 2, "activation": 1},
            lambda m: silu_of_groups(m, IMAGE + SKIP[:, None, None] + BIAS),
        ),
    ],
)
def test_fusions_for_a_gpu_are_as_their_unfused_forms(op_type, operands, attributes, unfused):
    m = ModelBuilder(21)
    assert_alike(run(*single(op_type, *operands, **attributes)), oracle(m.build(unfused(m)), {}))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("SkipLayerNormalization", X, None, GAMMA), "its input skip is missing"),
        (single("SkipLayerNormalization", X, X, normal(1)), r"gamma must have the shape \[8\]"),
        (single("QuickGelu", X, X), "at most 1 inputs"),
        (single("FusedGemm", IMAGE, IMAGE, activation="If"), 'activation "If" is not supported'),
        (single("FusedConv", IMAGE, IMAGE, activation="Clip"), "takes 2 activation_params"),
        (single("Conv", X, domain="com.microsoft.nchwc"), "ORT_ENABLE_EXTENDED or lower"),
        (single("BeamSearch", X), "without its sampling or search"),
        (single("PagedAttention", X), "before ONNX Runtime's tools fused it"),
    ],
)
def test_errors_name_the_fault_or_the_remedy(case, message):
    with pytest.raises(ModelError, match=message):
        npu.compile(case[0])
