import numpy as np
import onnx
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle


def refusal(model):
    with pytest.raises(npu.NpuError) as caught:
        npu.compile(model)
    return str(caught.value)


def test_all_unsupported_operators_are_listed_at_once_with_their_nodes():
    m = ModelBuilder()
    x = m.ImageDecoder(
        m.ImageDecoder(m.input("x", [2, 2, 2, 2]), name="first"), name="second\x1b[2J"
    )
    model = m.build(m.Relu(m.Multinomial(x, name="coin"), name="custom", domain="com.example"))
    assert refusal(model) == (
        'unsupported operators: ImageDecoder at "first", "second\\u001b[2J"; '
        'Multinomial at "coin"; '
        'com.example.Relu at "custom"; '
        "decode the image before the model, and export it with pixels as its input; "
        "export the network without its sampling or search, and choose from its logits; "
        "a custom one needs `stc compile --kernels FILE.py`"
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda m, x: m.Add(x, normal(5), name="n"), "cannot broadcast FP32 [2,3] with FP32 [1,5]"),
        (lambda m, x: m.Add(x, [1], name="n"), "cannot apply add to FP32, INT64"),
        (
            lambda m, x: m.MatMul(x, normal(4, 4), name="n"),
            "cannot multiply FP32 [2,3] by FP32 [4,4]",
        ),
        (lambda m, x: m.Reshape(x, [4, 2], name="n"), "cannot reshape FP32 [2,3] to [4, 2]"),
        (lambda m, x: m.Softmax(x, axis=2, name="n"), "axis 2 is out of range"),
        (lambda m, x: m.Gather(x, 2, name="n"), "index 2 is out of range"),
        (lambda m, x: m.Relu(x, slope=2.0, name="n"), 'does not have the attribute "slope"'),
        (lambda m, x: m.Softmax(x, axis=1.0, name="n"), 'the attribute "axis" must be INT'),
        (lambda m, x: m.Gelu(x, name="n"), "opset 17 does not have this operator"),
        (lambda m, x: m.Constant(value_int=1, value_string="a", name="n"), "is not supported"),
        (lambda m, x: m.Relu("ghost", name="n"), 'no input, initializer or node defines "ghost"'),
        (lambda m, x: m.Cast(x, to=8, name="n"), "a cast between strings and numbers"),
        (lambda m, x: m.Expand(x, x, name="n"), "the shape must be integers"),
        (lambda m, x: m.Conv(x, name="n"), "its input W is missing"),
    ],
)
def test_a_node_that_cannot_be_compiled_is_named(write, message):
    m = ModelBuilder()
    text = refusal(m.build(write(m, m.input("x", [2, 3]))))
    assert text.startswith('node "n" (')
    assert message in text


def test_a_name_that_is_not_text_is_refused():
    m = ModelBuilder()
    data = m.build(m.Relu(m.input("input", [2]))).SerializeToString()
    assert "not UTF-8" in refusal(data.replace(b"input", b"in\xffut"))


def test_an_old_opset_is_refused():
    m = ModelBuilder(opset=6)
    x = m.input("x", [2])
    assert "has opset 6" in refusal(m.build(m.Add(x, x)))


@pytest.mark.parametrize("unknown", [None, -1, "?", "None", "unk", "p2o.Dim.0"])
def test_unknown_lengths_are_independent_however_they_are_spelt(unknown):
    m = ModelBuilder()
    y = m.Concat(m.input("a", [unknown, unknown]), m.input("b", [unknown, 3]), axis=0)
    session = npu.InferenceSession(m.build(y))
    name = unknown if isinstance(unknown, str) else None
    assert [each.shape for each in session.get_inputs()] == [[name, name], [name, 3]]
    assert session.run(None, {"a": normal(2, 3), "b": normal(5, 3)})[0].shape == (7, 3)


def test_one_convolution_takes_any_image_size():
    m = ModelBuilder()
    x = m.input("x", ["n", 2, "height", "width"])
    y = m.Conv(x, normal(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER")
    y = m.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    model = m.build(y, m.GlobalAveragePool(y))
    session = npu.InferenceSession(model)
    for shape in [(1, 2, 9, 4), (2, 2, 16, 31)]:
        feeds = {"x": normal(*shape)}
        assert_close(session.run(None, feeds), oracle(model, feeds))


def test_a_model_s_own_fp16_inputs_and_outputs_keep_their_type():
    m = ModelBuilder()
    model = m.build(m.MatMul(m.input("x", [2, 8], np.float16), normal(8, 3).astype(np.float16)))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    feeds = {"x": normal(2, 8).astype(np.float16)}
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))


def test_an_average_leaves_out_what_overhangs_the_padding():
    m = ModelBuilder()
    window = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    model = m.build(m.AveragePool(m.input("x", [1, 2, 6]), count_include_pad=1, **window))
    feeds = {"x": normal(1, 2, 6)}
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))
