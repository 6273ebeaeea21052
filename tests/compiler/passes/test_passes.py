"""What the compiler makes of small models. Every one is also checked against ONNX Runtime."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.hardware.spec import KIB, STCP920
from npu.isa.instructions import Matmul, Vector
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle


def checked(model, **feeds):
    compiled = npu.compile(model, shapes={name: x.shape for name, x in feeds.items()})
    assert_close(npu.InferenceSession(compiled).run(None, feeds), oracle(model, feeds))
    return compiled


def primitives(compiled):
    kinds = (node.function or type(node.op).__name__ for node in compiled.graph.nodes)
    return Counter(kind for kind in kinds if kind not in ("Input", "Constant"))


def expressions(compiled):
    """The distinct lists of functions that the VME is given."""
    vectors = (each for each in compiled.programs[0].instructions() if isinstance(each, Vector))
    return {" ".join(step.function for step in each.steps) for each in vectors}


def test_arithmetic_on_constants_and_shapes_is_folded():
    m = ModelBuilder()
    x = m.input("x", ["n", 6])
    rows = m.Mul(m.Gather(m.Shape(x), [0]), [2])
    y = m.Mul(m.Reshape(x, m.Concat(rows, [-1], axis=0)), m.Sqrt(m.Add(1.0, 3.0)))
    compiled = checked(m.build(y), x=normal(5, 6))
    assert primitives(compiled) == {"Reshape": 1, "mul": 1}
    assert "FP32 [2*n,3] = mul(" in str(compiled.graph)


def test_dead_code_and_repeated_work_are_dropped():
    m = ModelBuilder()
    x = m.input("x", [4])
    m.Tanh(x)
    y = m.Add(m.Exp(m.Mul(x, 2.0)), m.Exp(m.Mul(x, 2.0)))
    assert primitives(checked(m.build(y), x=normal(4))) == {"mul": 1, "exp": 1, "add": 1}


def conv_and_norm(m, x):
    conv = m.Conv(x, normal(8, 8, 3, 3, scale=0.1), normal(8, seed=1), pads=[1] * 4)
    statistics = [normal(8, seed=seed) for seed in (2, 3, 4)]
    return conv, m.BatchNormalization(conv, *statistics, 1 + normal(8) ** 2)


def test_a_batch_norm_is_folded_into_the_convolution_before_it():
    m = ModelBuilder()
    _, y = conv_and_norm(m, m.input("x", [1, 8, 6, 6]))
    found = primitives(checked(m.build(y), x=normal(1, 8, 6, 6)))
    assert (found["Contract"], found["add"], found["mul"]) == (1, 1, 0)


def test_a_convolution_with_another_use_is_not_computed_twice_to_fold_a_batch_norm():
    m = ModelBuilder()
    outputs = conv_and_norm(m, m.input("x", [1, 8, 6, 6]))
    assert primitives(checked(m.build(*outputs), x=normal(1, 8, 6, 6)))["Contract"] == 1


def test_bias_residual_and_activation_are_fused_into_convolutions_with_no_transposes_between():
    m = ModelBuilder()
    first = m.Relu(conv_and_norm(m, m.input("x", [1, 8, 6, 6]))[1])
    y = m.Relu(m.Add(conv_and_norm(m, first)[1], first))
    compiled = checked(m.build(y), x=normal(1, 8, 6, 6))
    assert expressions(compiled) == {"", "add max", "add add max"}
    assert primitives(compiled)["Transpose"] == 2


def test_an_activation_is_fused_through_a_reshape():
    m = ModelBuilder()
    y = m.Reshape(m.MatMul(m.input("x", [6, 8]), normal(8, 5)), [2, 3, 5])
    compiled = checked(m.build(m.Tanh(m.Add(y, normal(5)))), x=normal(6, 8))
    assert expressions(compiled) == {"add tanh"}


def test_an_activation_is_fused_into_a_depthwise_convolution():
    m = ModelBuilder()
    y = m.Conv(m.input("x", [1, 8, 6, 6]), normal(8, 1, 3, 3), normal(8), group=8)
    assert expressions(checked(m.build(m.Relu(y)), x=normal(1, 8, 6, 6))) == {"mul add add max"}


def decomposed_layer_norm(m, x, gain, bias):
    centred = m.Sub(x, m.ReduceMean(x, axes=[-1]))
    deviation = m.Sqrt(m.Add(m.ReduceMean(m.Pow(centred, 2.0), axes=[-1]), 1e-12))
    return m.Add(m.Mul(m.Div(centred, deviation), gain), bias)


def test_a_layer_norm_is_one_expression_however_it_is_written_and_may_square_large_values():
    x, programs = normal(5, 48, scale=800), []
    for write in (decomposed_layer_norm, lambda m, *xs: m.LayerNormalization(*xs, epsilon=1e-12)):
        m = ModelBuilder()
        compiled = checked(m.build(write(m, m.input("x", [5, 48]), normal(48), normal(48))), x=x)
        assert len(expressions(compiled)) == 1
        programs.append([replace(each, origin="") for each in compiled.programs[0].instructions()])
    assert programs[0] == programs[1]


def test_a_chain_longer_than_one_instruction_is_cut():
    m = ModelBuilder()
    x = m.input("x", [7])
    for number in range(150):
        x = m.Tanh(m.Add(x, normal(7, seed=number) if number < 40 else 0.1 * number))
    assert len(expressions(checked(m.build(x), x=normal(7)))) > 1


def test_a_long_chain_of_concatenations_compiles():
    m = ModelBuilder()
    x = joined = m.input("x", [2])
    for _ in range(600):
        joined = m.Concat(joined, x, axis=0)
    checked(m.build(joined), x=normal(2))


def test_dead_tensors_give_their_memory_to_later_ones():
    def ddr_bytes(layers):
        m = ModelBuilder()
        x = m.input("x", [2048, 2048])
        for layer in range(layers):
            x = m.Softmax(x, axis=layer % 2)
        return npu.compile(m.build(x)).programs[0].ddr_bytes

    assert ddr_bytes(1) < ddr_bytes(2) == ddr_bytes(8)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_smaller_l1_gets_other_tiles_and_the_same_answers(use_card, precision):
    m = ModelBuilder()
    x = m.Flatten(m.Relu(conv_and_norm(m, m.input("x", [3, 8, 20, 20]))[1]))
    model, feeds = m.build(m.MatMul(x, normal(3200, 70, scale=0.02))), {"x": normal(3, 8, 20, 20)}
    compiled = npu.compile(model, precision)
    small = replace(STCP920, l1_data_bytes=16 * KIB, l1_weight_bytes=8 * KIB)

    def tiles(program):
        return {each.right.shape for each in program.instructions() if isinstance(each, Matmul)}

    assert tiles(compiled.lower({}, small)).isdisjoint(tiles(compiled.programs[0]))
    usual = npu.InferenceSession(compiled).run(None, feeds)
    use_card(small)
    np.testing.assert_array_equal(npu.InferenceSession(compiled).run(None, feeds), usual)
    assert_close(usual, oracle(model, feeds), precision)


def test_a_product_deeper_than_llb_is_summed_across_phases():
    m = ModelBuilder()
    model = m.build(m.MatMul(m.input("x", [2, 1_200_007]), m.input("y", [1_200_007, 3])))
    checked(model, x=normal(2, 1_200_007), y=normal(1_200_007, 3, seed=1))


def test_empty_tensors_and_sums_of_nothing():
    m = ModelBuilder()
    x = m.input("x", ["n", 4])
    outputs = m.MatMul(x, normal(4, 3)), m.ReduceSum(x, [0]), m.MatMul(m.Transpose(x), x)
    results = npu.InferenceSession(m.build(*outputs)).run(None, {"x": normal(0, 4)})
    assert [each.tolist() for each in results] == [[], [[0] * 4], [[0] * 4] * 4]


def test_an_output_may_be_an_input_a_constant_or_another_output():
    m = ModelBuilder()
    x = m.input("x", [3])
    y = m.Exp(x)
    checked(m.build(x, m.Identity(normal(2, 2)), y, m.Identity(y), m.Shape(x)), x=normal(3))
