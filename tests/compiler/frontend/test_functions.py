"""Local functions, sequences, and the other ways in which exporters package a graph."""

import numpy as np
import onnx.parser
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

HEADER = '<ir_version: 9, opset_import: ["": 18, "local": 1, "com.unused": 3]>'
LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def parse(body, *functions):
    graph = f"main (float[n, 4] x) => (float[n, 4] y) {{ {body} }}"
    return onnx.parser.parse_model(LOCAL.join([HEADER + graph, *functions]))


def check(model):
    feeds = {"x": normal(3, 4)}
    assert_close(npu.InferenceSession(model).run(None, feeds), oracle(model, feeds))


def test_functions_nest_with_attributes_defaults_and_inputs_left_out():
    check(
        parse(
            "a = local.Twice <slope = 0.5> (x)  top = Constant <value_float = 0.3> ()"
            "b = local.Act (a, top)  y = Add (a, b)",
            "Twice <slope> (p) => (r) { q = local.Act <alpha: float = @slope> (p)"
            "r = local.Act <alpha: float = @slope> (q) }",
            "Act <alpha: float = 0.1> (p, top) => (r) { q = LeakyRelu <alpha: float = @alpha> (p)"
            'r = Clip (q, "", top) }',
        )
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("F (p) => (r) { r = local.F (p) }", "calls itself"),
        ("F (p) => (r) { r = Multinomial (p) }", "unsupported operators: Multinomial"),
        ("F (p) => (r) { [inner] r = Softmax <axis = 5> (p) }", 'node "call/inner" (Softmax)'),
    ],
)
def test_what_is_wrong_in_a_function_is_named(function, message):
    with pytest.raises(npu.NpuError) as caught:
        npu.compile(parse("[call] y = local.F (x)", function))
    assert message in str(caught.value)


def test_an_unsupported_operator_in_a_function_that_nothing_calls_does_no_harm():
    check(parse("y = Relu (x)", "F (p) => (r) { r = Multinomial (p) }"))


def test_weights_that_are_listed_as_inputs_are_not_asked_for():
    m = ModelBuilder()
    model = m.build(m.MatMul(m.input("x", ["n", 4]), normal(4, 4)))
    model.graph.input.append(onnx.helper.make_tensor_value_info("c0", 1, [4, 4]))
    assert [each.name for each in npu.InferenceSession(model).get_inputs()] == ["x"]
    check(model)


@pytest.mark.parametrize("split", [[], [3], [[1, 3]]])
def test_a_list_of_tensors_is_taken_apart_and_put_together(split):
    m = ModelBuilder()
    parts = m.SplitToSequence(m.input("x", ["n", 4]), *split, axis=1, keepdims=len(split))
    last = m.SequenceAt(parts, -1)
    parts = m.SequenceInsert(m.SequenceErase(parts), m.Neg(last), 0)
    joined = m.ConcatFromSequence(parts, axis=1, new_axis=int(not split))
    check(m.build(joined, m.SequenceLength(parts)))


def test_an_input_without_a_rank_gets_one_from_its_example_shape():
    m = ModelBuilder()
    model = m.build(m.Softmax(m.input("x", None)))
    with pytest.raises(npu.NpuError, match="--shape"):
        npu.compile(model)
    session = npu.InferenceSession(npu.compile(model, shapes={"x": (1, 2)}))
    feeds = {"x": normal(3, 4)}
    assert_close(session.run(None, feeds), oracle(model, feeds))


def test_the_backend_runs_one_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])
    outputs = npu.onnx_backend.run_node(node, [np.float32([5, 1]), np.float32([2, 2])])
    assert outputs["difference"].tolist() == outputs[0].tolist() == [3, -1]
