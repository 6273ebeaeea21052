"""Models that come quantised, in the three forms."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

import npu
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from tests.support.onnx_models import ModelBuilder, normal, oracle, relative_error
from tests.support.quantisers import int8_oracle, int8_share, quantise_statically

SIGNS = [(x, w) for x in (np.uint8, np.int8) for w in (np.uint8, np.int8)]


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, True)


def run(model, feeds, **settings):
    return npu.InferenceSession(model, **settings).run(None, feeds)


@pytest.mark.parametrize(("x_type", "w_type"), SIGNS)
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(("batch", "depth"), [((), 5), ((2,), 131), ((), 9001)])
def test_integer_products_are_exact(x_type, w_type, constant, batch, depth):
    x, w = integers(x_type, *batch, 7, depth), integers(w_type, *batch, depth, 70, seed=1)
    x_zero, w_zero = integers(x_type, *batch, 7, 1, seed=2), integers(w_type, 70, seed=3)
    m = ModelBuilder()
    operands = m.input("x", x.shape, x_type), w if constant else m.input("w", w.shape, w_type)
    model = m.build(m.MatMulInteger(*operands, x_zero, w_zero))
    feeds = {"x": x} if constant else {"x": x, "w": w}
    expected = (x.astype(np.int32) - x_zero) @ (w.astype(np.int32) - w_zero)
    assert int8_share(model, feeds) == 1
    for executor in ("jit", "reference"):
        np.testing.assert_array_equal(
            run(model, feeds, executor=executor)[0], expected, strict=True
        )


@pytest.mark.parametrize(
    ("channels", "kernel", "settings"),
    [
        (3, (5, 3, 3, 3), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
        (6, (4, 3, 2, 3), {"group": 2, "auto_pad": "SAME_UPPER"}),
        (4, (4, 1, 3, 3), {"group": 4, "pads": [2] * 4, "dilations": [2, 2]}),
        (1001, (33, 1001, 3, 3), {"pads": [1] * 4}),  # Its steps start inside quads.
    ],
)
def test_an_integer_convolution_pads_with_its_zero_point(channels, kernel, settings):
    x, w = integers(np.uint8, 2, channels, 6, 7), integers(np.int8, *kernel)
    w_zero = integers(np.int8, len(w), seed=1) // 4
    m, wide = ModelBuilder(), ModelBuilder()
    given = m.input("x", ["n", channels, "h", "w"], np.uint8)
    model = m.build(m.ConvInteger(given, w, np.uint8(130), w_zero, **settings))
    centred = w.astype(np.float32) - w_zero[:, None, None, None]
    in_floats = wide.build(wide.Conv(wide.input("x", x.shape), centred, **settings))
    (expected,) = oracle(in_floats, {"x": x.astype(np.float32) - 130})
    assert np.abs(expected).max() < 2**23  # So floats hold it exactly.
    np.testing.assert_array_equal(run(model, {"x": x})[0], expected.astype(np.int32), strict=True)


def network(path, opset=17):
    """One of each operator for which ONNX Runtime's quantiser has a form of its own."""
    m = ModelBuilder(opset)
    x = m.input("x", ["batch", 3, 12, 12])
    a = m.Relu(m.Conv(x, normal(8, 3, 3, 3, scale=0.3), normal(8), pads=[1] * 4))
    b = m.LeakyRelu(m.Conv(a, normal(8, 4, 3, 3, scale=0.2), group=2, pads=[1] * 4), alpha=0.2)
    c = m.Conv(m.Add(a, b), normal(8, 1, 3, 3, scale=0.3), normal(8, seed=1), group=8, pads=[1] * 4)
    c = m.Mul(c, m.Sigmoid(m.GlobalAveragePool(c)))
    c = m.Where(normal(12, 12) > 0, c, b)
    window = {"kernel_shape": [3, 3], "strides": [3, 3]}
    d = m.Flatten(m.Concat(m.AveragePool(c, **window), m.MaxPool(c, **window), axis=1))
    d = m.Gemm(d, normal(24, 256, scale=0.1), normal(24), transB=1)
    d = m.Reshape(m.MatMul(d, normal(24, 20, scale=0.2)), [-1, 4, 5])
    y = m.MatMul(m.Softmax(m.Mul(d, 0.3), axis=1), m.Transpose(d, perm=[0, 2, 1]))
    model = m.build(y)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, path)
    return path


IMAGES = {"x": normal(16, 3, 12, 12, seed=7)}


@pytest.mark.parametrize("form", list(QuantFormat))
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel", "opset"),
    [("QUInt8", "QInt8", True, 17), ("QInt8", "QInt8", True, 21), ("QUInt8", "QUInt8", False, 11)],
)
def test_a_statically_quantised_network_agrees(
    tmp_path, form, activations, weights, per_channel, opset
):
    path = quantise_statically(
        network(tmp_path / "float.onnx", opset),
        tmp_path / "int8.onnx",
        [{"x": normal(8, 3, 12, 12, seed=5)}],
        quant_format=form,
        activation_type=QuantType[activations],
        weight_type=QuantType[weights],
        per_channel=per_channel,
        reduce_range=activations == "QInt8",  # So that no sum of the oracle's saturates.
        extra_options={"ForceQuantizeNoInputCheck": True},  # Or it leaves Where half done.
    )
    if form is QuantFormat.QOperator:
        assert len({node.op_type for node in onnx.load(path).graph.node if node.domain}) == 10
    npu.compile(path).save(tmp_path / "int8.stcm")
    # ONNX Runtime's rewrites take a QDQ file 1% away from what it says, and with exact sums it has
    # no QGemm for signed activations. Those two are run as written.
    as_written = form is QuantFormat.QDQ or activations == "QInt8"
    (expected,) = (oracle if as_written else int8_oracle)(path, IMAGES)
    assert relative_error(run(tmp_path / "int8.stcm", IMAGES)[0], expected) < 5e-3
    assert int8_share(path, IMAGES) == 1
    assert keeps_rows_independent(npu.compile(path).graph)


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
def test_a_dynamically_quantised_network_agrees_and_its_batches_are_not_joined(tmp_path, weights):
    source, path = network(tmp_path / "float.onnx"), tmp_path / "int8.onnx"
    quantize_dynamic(source, path, weight_type=QuantType[weights])
    assert relative_error(run(path, IMAGES)[0], int8_oracle(path, IMAGES)[0]) < 1e-3
    assert int8_share(path, IMAGES) > 0.95
    assert not keeps_rows_independent(npu.compile(path).graph)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm_is_no_further_from_floats_than_the_oracle(
    tmp_path, per_channel
):
    m = ModelBuilder()
    weights = normal(2, 32, 6, scale=0.4), normal(2, 32, 8, seed=1, scale=0.4), normal(2, 64)
    y = m.LSTM(m.input("x", ["t", 2, 6]), *weights, hidden_size=8, direction="bidirectional")
    model, feeds, path = m.build(y), {"x": normal(9, 2, 6, seed=2)}, tmp_path / "int8.onnx"
    quantize_dynamic(model, path, per_channel=per_channel)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    (exact,), (actual,), (peer,) = oracle(model, feeds), run(path, feeds), int8_oracle(path, feeds)
    assert relative_error(actual, exact) <= relative_error(peer, exact)


def test_a_product_fused_with_its_scales_agrees():
    m = ModelBuilder()
    q, scale, zero = m.DynamicQuantizeLinear(m.input("x", [2, 3, 20]), outputs=3)
    w, w_zero = integers(np.uint8, 20, 9), integers(np.uint8, 9, seed=1)
    y = m.MatMulIntegerToFloat(
        q, w, scale, normal(9), zero, w_zero, normal(9), domain="com.microsoft"
    )
    model, feeds = m.build(y), {"x": normal(2, 3, 20)}
    model.opset_import.add(domain="com.microsoft", version=1)
    assert relative_error(run(model, feeds)[0], int8_oracle(model, feeds)[0]) < 1e-5


def random_operand(m, rng, name, shape):
    """A dequantised tensor of that shape, by way of a transposition, a slice and some padding."""
    order, dtype = rng.permutation(len(shape)), (np.uint8, np.int8)[rng.integers(2)]
    pads = rng.integers(0, 2, (2, len(shape))) * rng.integers(2)
    stored = (np.array(shape) - pads.sum(0) + 1)[order].tolist()
    axis, values = int(rng.integers(len(shape))), integers(dtype, *stored, seed=rng)
    sizes = stored[axis : axis + rng.integers(2)]
    parameters = normal(*sizes, seed=rng), integers(dtype, *sizes, seed=rng)
    feeds = {name: values} if name == "x" or rng.integers(2) else {}
    x = m.DequantizeLinear(
        m.input(name, stored, dtype) if feeds else values, *parameters, axis=axis
    )
    x = m.Slice(
        m.Transpose(x, perm=np.argsort(order).tolist()), [1] * len(shape), [99] * len(shape)
    )
    return m.Pad(x, pads.ravel()), feeds


def test_products_of_random_views_agree_whether_or_not_integers_can_do_them():
    shares = set()
    for seed in range(40):
        m, rng = ModelBuilder(), np.random.default_rng(seed)
        x, feeds = random_operand(m, rng, "x", (3, 4, 6))
        w, more = random_operand(m, rng, "w", (6, 10))
        shapes = [([12, 6], [6, 10]), ([2, 6, 6], [2, 6, 5]), ([3, 2, 2, 6], [1, 6, 10])][seed % 3]
        model, feeds = m.build(m.MatMul(*map(m.Reshape, (x, w), shapes))), feeds | more
        (actual,) = run(model, feeds, precision="fp32", executor="reference")
        assert relative_error(actual, oracle(model, feeds)[0]) < 1e-5, seed
        shares.add(int8_share(model, feeds))
    assert shares == {0, 1}


def test_scales_too_small_for_fp16_keep_their_digits(caplog):
    m = ModelBuilder()
    q, scale, zero = m.DynamicQuantizeLinear(m.input("x", [4, 256]), outputs=3)
    sums = m.Cast(m.MatMulInteger(q, integers(np.int8, 256, 40), zero), to=onnx.TensorProto.FLOAT)
    y = m.Mul(m.Transpose(sums), m.Mul(scale, np.abs(normal(40, 1)) * 1e-3))
    model, feeds = m.build(y), {"x": normal(4, 256, scale=1e-3)}
    assert relative_error(run(model, feeds)[0], int8_oracle(model, feeds)[0]) < 1e-6
    assert not caplog.records


@pytest.mark.parametrize(
    ("scales", "settings"),
    [((), {}), ((500,), {"axis": 0}), ((60,), {}), ((500, 4), {"block_size": 16})],
)
def test_an_embedding_table_stays_in_eight_bits(scales, settings):
    m = ModelBuilder(21)
    parameters = normal(*scales), integers(np.uint8, *scales, seed=1)
    table = m.DequantizeLinear(integers(np.uint8, 500, 60), *parameters, **settings)
    model = m.build(m.Gather(table, m.input("ids", ["n", 2], np.int64)))
    feeds, compiled = {"ids": np.array([[0, 499], [-3, 7]])}, npu.compile(model)
    np.testing.assert_allclose(run(compiled, feeds)[0], oracle(model, feeds)[0], rtol=1e-3)
    assert len(compiled.weights) < 500 * 60 * 1.7


@pytest.mark.parametrize(
    ("depth", "scales", "settings"),
    [(8, (8,), {"axis": 0}), (8, (2, 5), {"axis": 0, "block_size": 4}), (40_000, (), {})],
    ids=["along the depth", "in blocks", "too deep for INT32"],
)
def test_a_product_that_integers_cannot_do_is_done_in_floats(depth, scales, settings):
    m = ModelBuilder(21)
    steps = 1 + normal(*scales) ** 2
    w = m.DequantizeLinear(np.full((depth, 5), 255, np.uint8), steps, **settings)
    model = m.build(m.MatMul(m.DequantizeLinear(m.input("x", [2, depth], np.uint8), 0.5), w))
    feeds = {"x": np.full((2, depth), 255, np.uint8)}
    assert int8_share(model, feeds) == 0
    assert relative_error(run(model, feeds, precision="fp32")[0], oracle(model, feeds)[0]) < 1e-3


@pytest.mark.parametrize("name", ["QuantizeLinear", "DequantizeLinear"])
@pytest.mark.parametrize(
    ("scales", "settings"), [((3,), {}), ((2, 3), {"block_size": 2}), ((2, 4), {})]
)
def test_scales_of_the_wrong_shape_are_refused(name, scales, settings):
    m = ModelBuilder(21)
    x = m.input("x", [2, 4], np.float32 if name == "QuantizeLinear" else np.int8)
    with pytest.raises(npu.NpuError, match=name):
        npu.compile(m.build(m.node(name, x, normal(*scales), **settings)))


@pytest.mark.parametrize("rows", [4, 5])
def test_scales_that_contradict_the_use_of_a_dynamic_axis_are_refused(rows):
    m = ModelBuilder(21)
    weights = m.DequantizeLinear(m.input("w", ["rows", 3], np.int8), normal(5), axis=0)
    model = m.build(m.MatMul(m.input("x", [2, 4]), weights))
    with pytest.raises(npu.NpuError):
        run(model, {"w": integers(np.int8, rows, 3), "x": normal(2, 4)})


@pytest.mark.parametrize(
    ("name", "size_bytes"),
    [
        ("q4_0", 18),
        ("q4_1", 20),
        ("q5_0", 22),
        ("q5_1", 24),
        ("q8_0", 34),
        ("iq4_nl", 18),
        ("mxfp4", 17),
    ],
)
def test_packed_blocks_decode_as_onnx_defines(name, size_bytes):
    m = ModelBuilder(29)
    data = m.input("x", [6 * size_bytes], np.uint8)
    model = m.build(m.DequantizePacked(data, format=f"gguf:{name}", shape=[3, 64]))
    feeds = {"x": integers(np.uint8, 6 * size_bytes) & 0xBF}  # Finite scales.
    expected = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(run(model, feeds, precision="fp32")[0], expected[0], rtol=1e-6)
