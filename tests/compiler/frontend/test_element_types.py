"""Element types: conversions to FP16 round, integers do not wrap, and mismatches are rejected."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import npu
from tests.support.onnx_models import ModelBuilder, oracle


def parsed(inputs, body, output="y"):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        g ({inputs}) => ({output}) {{ {body} }}
        <domain: "local", opset_import: ["" : 21]>
        Like (p, q) => (r) {{ r = CastLike (p, q) }}
    """)


def run(model, feeds):
    return npu.InferenceSession(model, precision="fp32").run(None, feeds)[0]


def assert_same_as_onnx_runtime(model, feeds):
    np.testing.assert_array_equal(run(model, feeds), oracle(model, feeds)[0], strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "r = CastLike (x, h)",
        "k = Constant <value = float16 {15360}> () r = CastLike (x, k)",
        "k = Cast <to = 10> (c) n = Neg (k) r = CastLike (x, n)",
        "k = Cast <to = 1> (h) r = CastLike (x, k)",
        "i = Cast <to = 7> (x) r = CastLike (i, h)",
        "r = local.Like (x, h)",
        "r = If (c) <then_branch = t () => (float16[2] p) { p = CastLike (x, h) }, "
        "else_branch = e () => (float16[2] q) { q = Abs (h) }>",
        'n = Constant <value = int64 {2}> () r = Loop (n, "", h) <body = '
        "b (int64 i, bool go, float16[2] s) => (bool on, float16[2] t) "
        "{ on = Identity (go) t = CastLike (x, s) }>",
        "q = Constant <value = int8[2] {127, 101}> () r = DequantizeLinear <axis = 0> (q, h)",
        "square = Mul (h, h) r = IsInf (square)",
    ],
)
def test_a_conversion_to_fp16_rounds(body):
    model = parsed("float[2] x, float16[2] h, bool c", f"{body} y = Cast <to = 1> (r)")
    feeds = {"x": np.float32([2049, 0.1]), "h": np.float16([300, 0.0003]), "c": np.array(True)}
    assert_same_as_onnx_runtime(model, feeds)


def test_random_numbers_like_an_fp16_tensor_are_fp16_values():
    model = parsed("float16[99] h", "r = RandomNormalLike <seed = 1.0> (h) y = Cast <to = 1> (r)")
    y = run(model, {"h": np.zeros(99, np.float16)})
    assert y.std() > 0.5
    np.testing.assert_array_equal(y, y.astype(np.float16))


def test_an_fp16_tensor_has_16_bits_to_reinterpret():
    if not onnx.defs.has("BitCast"):
        pytest.skip("this release of onnx has no BitCast")
    m, h = ModelBuilder(onnx.defs.onnx_opset_version()), np.float16([1.5, -0.1])
    model = m.build(m.BitCast(m.input("h", [2], np.float16), to=TensorProto.INT16))
    np.testing.assert_array_equal(run(model, {"h": h}), h.view(np.int16), strict=True)


def test_weights_of_a_type_that_the_card_lacks_are_rejected_by_name():
    model = parsed("float[2] x", "v = Cast <to = 1> (w) y = Mul (x, v)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.complex64([1, -2]), "w"))
    with pytest.raises(npu.NpuError, match='"w": the element type COMPLEX64 is not supported'):
        npu.compile(model)


@pytest.mark.parametrize(
    ("declared", "body", "problem"),
    [
        ("int64", "y = Neg (x)", "INT64 but computed as FP32"),
        ("bool", "y = Neg (x)", "BOOL but computed as FP32"),
        ("float16", "y = Neg (x)", "FP16 but computed as FP32"),
        ("int32", "y = Cast <to = 7> (x)", "INT32 but computed as INT64"),
        ("float", "y = Cast <to = 11> (x)", "FP32 but computed as FP64"),
    ],
)
def test_an_output_declared_with_another_type_is_rejected(declared, body, problem):
    model = parsed("float[2] x", body, f"{declared}[2] y")
    with pytest.raises(Exception, match="Type Error"):
        oracle(model, {"x": np.ones(2, np.float32)})
    with pytest.raises(npu.NpuError, match=f'output "y": it is declared {problem}'):
        npu.compile(model)


def reduction(operator, dtype):
    m = ModelBuilder(18)
    return m.build(m.node(operator, m.input("x", ["rows", "n"], dtype), [1], keepdims=0))


@pytest.mark.parametrize("operator", ["Mean", "Sum", "Prod", "L1", "L2", "SumSquare"])
def test_an_int32_reduction_does_not_wrap(operator):
    big = 2 * 10**9
    x = np.int32([[big, big, big], [-big, -big, 7], [big, big, -big], [big, big, 0], [-7, 1, 2]])
    assert_same_as_onnx_runtime(reduction(f"Reduce{operator}", np.int32), {"x": x})


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_an_integer_mean_is_exact_and_a_sum_is_exact_or_saturates(dtype):
    """Python's integers are the oracle, since ONNX Runtime sums in FP64."""
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x = random.integers(limits.min, limits.max, (60, 3), dtype, endpoint=True)
    x[:20] = random.integers(max(limits.min, -9), 9, (20, 3))
    x[20:23] = [[limits.max] * 3, [limits.min] * 3, [limits.max, limits.min, limits.max]]
    sums = [sum(row) for row in x.tolist()]
    means = [abs(each) // 3 * (-1 if each < 0 else 1) for each in sums]
    assert run(reduction("ReduceMean", dtype), {"x": x}).tolist() == means
    saturated = [min(max(each, limits.min), limits.max) for each in sums]
    assert run(reduction("ReduceSum", dtype), {"x": x}).tolist() == saturated


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.float32])
def test_shrink_keeps_its_attributes_as_floats(dtype):
    m = ModelBuilder()
    model = m.build(m.Shrink(m.input("x", [6], dtype), lambd=1.5, bias=1.5))
    assert_same_as_onnx_runtime(model, {"x": np.array([0, 1, 2, 7, 100, -9]).astype(dtype)})
