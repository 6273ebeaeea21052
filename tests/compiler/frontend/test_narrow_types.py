"""BF16, FP8, FP4 and integers of under a byte. ml_dtypes is the oracle of their bits."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import npu
from npu.compiler.ir.element_types import EmulatedType
from npu.errors import InputError, ModelError
from tests.support.onnx_models import oracle

KINDS = [x for x in EmulatedType if x.name not in ("FP16", "STRING")]
KINDS = [x for x in KINDS if hasattr(TensorProto, x.onnx_name)]
SIGNED_FLOATS = [x for x in KINDS if x.in_registers.kind == "f" and x.name != "FP8E8M0"]
OPSET = onnx.defs.onnx_opset_version()


def each_of(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.name)


def code(kind):
    return getattr(TensorProto, kind.onnx_name)


def model_of(body, inputs, outputs="y", weights=(), opset=OPSET):
    """`inputs` has the type's code and the shape of each."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g () => ({outputs}) {{ {body} }}'
    )
    model.graph.input.extend(helper.make_tensor_value_info(k, *v) for k, v in inputs.items())
    model.graph.initializer.extend(weights)
    return model


def every_value(kind):
    return np.arange(2**kind.bits).astype(kind.stored.numpy).view(kind.numpy)


def assert_same_values(actual, expected):
    """Zeros must have one sign, but NaNs need not."""
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (actual, expected)))


def stored(kind, values, name="w"):
    """As ONNX's raw data."""
    bits = values.view(kind.stored.numpy).ravel()
    if kind.bits < 8:
        rows = np.pad(bits, (0, -len(bits) % (8 // kind.bits))).reshape(-1, 8 // kind.bits)
        bits = (rows << np.arange(0, 8, kind.bits)).sum(1).astype(np.uint8)
    return TensorProto(name=name, data_type=code(kind), dims=values.shape, raw_data=bits.tobytes())


@each_of(KINDS)
def test_every_value_goes_in_and_comes_out(kind):
    model = model_of("y = Identity (x) z = Cast <to = 1> (x)", {"x": (code(kind), ["n"])}, "y, z")
    session, x = npu.InferenceSession(model), every_value(kind)
    same, wide = session.run(None, {"x": x})
    assert_same_values(same, x)
    assert_same_values(wide, x.astype(np.float32))
    assert session.get_outputs()[0].type == f"tensor({kind.onnx_name.lower()})"
    with pytest.raises(InputError, match=f"expected {kind.name} .n., got {kind.stored.name}"):
        session.run(None, {"x": x.view(kind.stored.numpy)})


@each_of(SIGNED_FLOATS)
def test_a_cast_rounds_to_nearest_even_and_saturates_if_asked(kind):
    values = every_value(kind).astype(np.float32)
    values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    specials = np.float32(
        [np.inf, -np.inf, -0.0, 3.4e38, 1e-45, -1e-45, np.nan][: 6 + kind.bits // 8]
    )
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), specials])
    body = f"y = Cast <to = {code(kind)}, saturate = 0> (x) z = Cast <to = {code(kind)}> (x)"
    plain, saturated = npu.InferenceSession(model_of(body, {"x": (1, ["n"])}, "y, z")).run(
        None, {"x": x}
    )
    largest = np.inf if kind is EmulatedType.BF16 else float(ml_dtypes.finfo(kind.numpy).max)
    assert_same_values(plain, x.astype(kind.numpy))
    assert_same_values(saturated, np.clip(x, -largest, largest).astype(kind.numpy))


def test_a_double_is_rounded_once():
    model = model_of("y = Cast <to = 16> (x)", {"x": (TensorProto.DOUBLE, [2])})
    (y,) = npu.InferenceSession(model).run(None, {"x": np.array([257 + 1e-9, 1e300])})
    assert y.astype(float).tolist() == [258, np.inf]


@each_of(KINDS)
def test_weights_are_read_from_any_place(kind, tmp_path):
    w = np.random.default_rng(0).choice(every_value(kind), (131, 67))
    raw = stored(kind, w)
    listed = TensorProto(name="w", data_type=code(kind), dims=w.shape)
    listed.int32_data.extend(np.frombuffer(raw.raw_data, kind.stored.numpy).tolist())
    external = TensorProto(name="w", data_type=code(kind), dims=w.shape, data_location=1)
    external.external_data.add(key="location", value="w.bin")
    (tmp_path / "w.bin").write_bytes(raw.raw_data)
    body = """a = Constant <value_ints = [1, 3]> () e = Constant <value_ints = [130, 66]> ()
        s = Slice (w, a, e) t = Transpose (s) y = Cast <to = 1> (t)"""
    for tensor in (raw, listed, external):
        (path := tmp_path / "m.onnx").write_bytes(
            model_of(body, {}, weights=[tensor]).SerializeToString()
        )
        (y,) = npu.InferenceSession(path, executor="reference").run(None, {})
        assert_same_values(y, w[1:130, 3:66].T.astype(np.float32))
    raw.raw_data = raw.raw_data[:-1]
    with pytest.raises(ModelError, match=f"bytes of data are no {kind.name} "):
        npu.compile(model_of(body, {}, weights=[raw]))


@each_of([EmulatedType.INT4, EmulatedType.UINT4])
def test_blocks_of_4_bits_are_quantised_and_multiplied_as_onnx_runtime_does(kind):
    random = np.random.default_rng(0)
    w, zero = (random.choice(every_value(kind), (rows, 40)) for rows in (72, 5))
    scale = onnx.numpy_helper.from_array(random.uniform(0.1, 1, (5, 40)).astype(np.float32), "s")
    body = """d = DequantizeLinear <axis = 0, block_size = 16> (w, s, z) y = MatMul (x, d)
        q = QuantizeLinear <axis = 0, block_size = 16> (v, s, z)
        r = DequantizeLinear <axis = 0, block_size = 16> (q, s, z)"""
    weights = [stored(kind, w), stored(kind, zero, "z"), scale]
    model = model_of(body, {"x": (1, [3, 72]), "v": (1, [72, 40])}, "y, r", weights, 21)
    feeds = {
        "x": random.standard_normal((3, 72), "f"),
        "v": 4 * random.standard_normal(w.shape, "f"),
    }
    (y, r), expected = npu.InferenceSession(model).run(None, feeds), oracle(model, feeds)
    np.testing.assert_allclose(y, expected[0], rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(r, expected[1])


def test_bf16_is_computed_in_fp32_and_rounded_as_an_output(tmp_path):
    kind, random = EmulatedType.BF16, np.random.default_rng(0)
    x, w = (random.integers(-99, 99, shape).astype(kind.numpy) for shape in ((5, 80), (80, 70)))
    model = model_of(
        "p = MatMul (x, w) y = Relu (p)", {"x": (16, ["n", 80])}, "y", [stored(kind, w)]
    )
    npu.compile(model).save(tmp_path / "m.stcm")
    (y,) = npu.InferenceSession(tmp_path / "m.stcm").run(None, {"x": x})
    exact = np.maximum(x.astype(np.float32) @ w.astype(np.float32), 0)
    assert_same_values(y, exact.astype(kind.numpy))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add (q, q)", 'its input "q" cannot be INT4; cast or dequantise it first'),
        ("y = Relu (f)", 'its input "f" cannot be FP8E5M2'),
        ("y = Concat <axis = 0> (f, x)", "must have the type of the others"),
        ("y = DequantizeLinear (x, x)", "it takes integers, FP8 or FP4, not FP32"),
        ("y = QuantizeLinear <output_dtype = 3> (x, x, q)", "of the type of the zero point"),
    ],
)
def test_a_narrow_type_is_never_taken_for_its_registers(body, message):
    inputs = {"q": (TensorProto.INT4, [1]), "f": (TensorProto.FLOAT8E5M2, [1]), "x": (1, [1])}
    with pytest.raises(ModelError, match=message):
        npu.compile(model_of(body, inputs))


def test_samples_for_calibration_have_the_models_types():
    w = onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "w")
    model = model_of("f = Cast <to = 1> (x) y = MatMul (f, w)", {"x": (16, ["n", 64])}, "y", [w])
    x = np.full((4, 64), 3, ml_dtypes.bfloat16)
    session = npu.InferenceSession(npu.compile(model, "int8", calibration={"x": x}))
    np.testing.assert_allclose(session.run(None, {"x": x})[0], 192, rtol=0.01)
