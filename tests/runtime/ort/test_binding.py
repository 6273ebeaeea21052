import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from onnxruntime import OrtValue

import npu
from npu import host
from tests.support.manuals import code_blocks
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, oracle_session

X = normal(2, 4)


def two_outputs():
    m = ModelBuilder()
    x = m.input("x", ["n", 4])
    return m.build(m.Neg(x, name="a"), m.ArgMax(x, axis=1, name="b"))


MODEL = two_outputs()
NEGATED, LARGEST = oracle(MODEL, {"x": X})


@pytest.fixture(scope="module")
def session():
    return npu.InferenceSession(MODEL)


@pytest.fixture(params=["ours", "onnxruntime"])
def either(request, session):
    return session if request.param == "ours" else oracle_session(MODEL)


def test_outputs_come_in_the_order_of_their_binding(either):
    binding = either.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("b:0")
    binding.bind_output("a:0", "cpu")
    binding.synchronize_inputs()
    either.run_with_iobinding(binding, onnxruntime.RunOptions())
    binding.synchronize_outputs()
    assert_close(binding.copy_outputs_to_cpu(), [LARGEST, NEGATED])
    assert_close([each.numpy() for each in binding.get_outputs()], [LARGEST, NEGATED])
    binding.clear_binding_outputs()
    binding.bind_output("a:0")
    either.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [NEGATED])


def test_buffers_are_read_and_written_in_place_by_each_run(either):
    x, negated = np.zeros_like(X), np.zeros_like(X)
    largest = OrtValue.ortvalue_from_shape_and_type([2, 1], np.int64)
    binding = either.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("a:0", "cpu", 0, TensorProto.FLOAT, x.shape, negated.ctypes.data)
    binding.bind_ortvalue_output("b:0", largest)
    for values in (-X, X):
        x[...] = values
        either.run_with_iobinding(binding)
        assert_close([negated, largest.numpy()], oracle(MODEL, {"x": values}))


def test_an_ortvalue_may_be_updated_between_runs(either):
    binding = either.io_binding()
    binding.bind_ortvalue_input("x", value := OrtValue.ortvalue_from_numpy(np.zeros_like(X)))
    binding.bind_output("a:0")
    value.update_inplace(X)
    either.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [NEGATED])


@pytest.mark.parametrize("place", [np.array, host.to_device])
@pytest.mark.parametrize("device", [0, 1])
def test_outputs_stay_on_the_card_and_feed_the_next_run(session, place, device):
    binding, largest = session.io_binding(), host.zeros((2, 1), "int64")
    binding.bind_ortvalue_input("x", place(X))
    binding.bind_output("a:0", "npu", device)
    binding.bind_ortvalue_output("b:0", largest)
    session.run_with_iobinding(binding)
    first = binding.get_outputs()[0]
    assert (first.device_name(), first.data.device.id) == ("npu", device)
    assert_close([largest.numpy()], [LARGEST])
    binding.bind_ortvalue_input("x", first)
    session.run_with_iobinding(binding)
    assert_close([first.numpy(), binding.copy_outputs_to_cpu()[0]], [NEGATED, X])


def test_an_empty_buffer_needs_no_address(session):
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (0, 4), 0)
    binding.bind_output("a:0")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 4]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("bind_cpu_input", ("y", X), 'unknown input "y": the model has "x"'),
        ("bind_output", ("x",), 'unknown output "x": the model has "a:0", "b:0"'),
        ("bind_output", ("a:0", "cuda"), 'the device type is "cpu" or "npu", not "cuda"'),
        ("bind_output", ("a:0", "cpu", 0, None, None, 64), "needs its element_type and its shape"),
        ("bind_input", ("x", "cuda", 0, np.float32, (2, 4), 64), 'not of "cuda"'),
        ("bind_input", ("x", "cpu", 0, np.float32, (2, 4), 0), "its address is null"),
        ("bind_input", ("x", "cpu", 0, np.float32, (-2, 4), 64), "a length is negative"),
        ("bind_input", ("x", "cpu", 0, TensorProto.STRING, (2,), 64), "numbers of whole bytes"),
        ("bind_input", ("x", "cpu", 0, TensorProto.INT4, (2,), 64), "numbers of whole bytes"),
        ("bind_input", ("x", "cpu", 0, 999, (2,), 64), "cannot bind a buffer of 999"),
        ("bind_ortvalue_output", ("a:0", [0.0]), "an array or a tensor, not list"),
        ("get_outputs", (), "call run_with_iobinding first"),
    ],
)
def test_a_wrong_binding_is_rejected(session, method, arguments, message):
    with pytest.raises(npu.NpuError, match=message):
        getattr(session.io_binding(), method)(*arguments)


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (None, "no output is bound"),
        (
            normal(3, 2, 4),
            r'output "a:0": the buffer is FP32 \[3,2,4\], but its value is FP32',
        ),
        (np.zeros((2, 4)), "the buffer is FP64"),
        (np.broadcast_to(X, X.shape), "read-only"),
    ],
)
def test_a_buffer_must_fit_its_output(session, buffer, message):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    if buffer is not None:
        binding.bind_ortvalue_output("a:0", buffer)
    with pytest.raises(npu.NpuError, match=message):
        session.run_with_iobinding(binding)


def test_onnxruntimes_own_binding_can_be_made_as_optimum_does_but_not_run(session, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", npu.InferenceSession)
    binding = onnxruntime.IOBinding(session)
    with pytest.raises(npu.NpuError, match=r"use session\.io_binding\(\)"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("shape", [["n", 4], None])
def test_zipmaps_dicts_come_back_however_the_input_is_given(shape):
    m = ModelBuilder()
    labels = {"domain": "ai.onnx.ml", "classlabels_strings": list("abcd")}
    model = m.build(m.ZipMap(m.Neg(m.input("x", shape)), name="p", **labels))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    session, expected = npu.InferenceSession(model), oracle(model, {"x": X})
    binding = session.io_binding()
    binding.bind_output("p:0")
    for x in (X, X.tolist(), host.to_device(X)):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        assert session.run(None, {"x": x}) == binding.copy_outputs_to_cpu() == expected


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(object, ["a", "字"]), (ml_dtypes.bfloat16, [1.5, 2]), (ml_dtypes.int4, [-8, 7])],
)
def test_a_list_is_converted_to_a_type_that_the_card_lacks(dtype, values):
    m = ModelBuilder(opset=21)
    session = npu.InferenceSession(m.build(m.Identity(m.input("x", [2], dtype))))
    (output,) = session.run(None, {"x": values})
    assert (output.dtype, output.tolist()) == (dtype, values)


def test_the_manuals_loop_keeps_its_state_on_the_card():
    m = ModelBuilder()
    model = m.build(m.Add(m.input("state", [2, 4]), 1.0))
    model.graph.node[0].output[0] = model.graph.output[0].name = "next_state"
    names = {"npu": npu, "session": npu.InferenceSession(model), "state": X, "steps": 3}
    exec(code_blocks("models/onnxruntime.md")[-1][1], names)
    assert_close([names["state"]], [X + 1 + 1 + 1])
    assert names["binding"].get_outputs()[0].device_name() == "npu"


def test_a_list_is_not_wrapped_round_to_fit_four_bits():
    m = ModelBuilder(opset=21)
    session = npu.InferenceSession(m.build(m.Identity(m.input("x", [2], ml_dtypes.int4))))
    with pytest.raises(npu.NpuError, match='input "x": a value is out of range for int4'):
        session.run(None, {"x": [7, 8]})
