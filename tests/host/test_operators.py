"""Operators that are called one at a time, against ONNX Runtime and NumPy."""

import operator

import numpy as np
import pytest

import npu
from npu import host
from npu.host import ops
from npu.runtime.eager import operators
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

X = normal(4, 6)


@pytest.mark.parametrize("executor", ["jit", "reference"])
@pytest.mark.parametrize(
    ("name", "tensors", "more", "attributes", "outputs"),
    [
        ("Softmax", [X], [], {"axis": 0}, 1),
        ("Gemm", [X, normal(5, 6)], [normal(5)], {"transB": 1, "alpha": 2.0}, 1),
        ("Conv", [normal(1, 3, 6, 6), normal(4, 3, 3, 3)], [], {"pads": [1] * 4}, 1),
        ("Gather", [X, np.array([3, -1, 0])], [], {}, 1),
        ("Reshape", [X], [[3, -1]], {}, 1),
        ("Reshape", [X, np.array([2, 12])], [], {}, 1),
        ("Concat", [X, -X], [], {"axis": 1}, 1),
        ("Split", [X], [[2, 4]], {"axis": 1}, 2),
        ("TopK", [X], [[2]], {}, 2),
        ("NonZero", [X > 0], [], {}, 1),
    ],
)
def test_an_operator_gives_onnx_runtimes_answer(name, tensors, more, attributes, outputs, executor):
    m, feeds = ModelBuilder(), {f"x{n}": each for n, each in enumerate(tensors)}
    inputs = [m.input(key, each.shape, each.dtype) for key, each in feeds.items()]
    names = m.node(name, *inputs, *more, outputs=outputs, **attributes)
    expected = oracle(m.build(*np.atleast_1d(names)), feeds)
    operands = [host.to_device(each, 2) for each in tensors]
    results = getattr(ops, name)(*operands, *more, **attributes, executor=executor)
    results = results if outputs > 1 else [results]
    assert {each.device.id for each in results} == {2}
    assert_close([each.numpy() for each in results], expected, "fp32")


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_pythons_operators_mean_what_they_do_in_numpy(name):
    apply, a, b = getattr(operator, name), np.float32([1, 2, 3]), np.float32([3, 2, 0.5])
    x = host.to_device(a)
    results = [apply(x, host.to_device(b)), apply(b, x), apply(2, x)]
    expected = [apply(a, b), apply(b, a), apply(2, a)]
    assert_close([each.numpy() for each in results], expected, "fp32")


def test_operands_keep_their_types_and_numbers_take_them():
    half = X.astype(np.float16)
    x = host.to_device(half)
    assert_close([(abs(-x) @ half.T * 0.5).numpy()], [abs(half) @ half.T * np.float16(0.5)])
    assert ops.Cast(x, to="int8").dtype == ops.Cast(x, to=np.int8).dtype == np.int8
    signs = ops.Where(x > 0, 1, -1.0).numpy()
    np.testing.assert_array_equal(signs, np.sign(X), strict=True)
    np.testing.assert_array_equal(ops.Clip(x, None, 0.5).numpy(), half.clip(max=0.5), strict=True)


def test_optional_outputs_and_older_opsets_can_be_asked_for():
    x = host.to_device(X)
    _, mean = ops.LayerNormalization(x, np.ones(6, np.float32), outputs=2)
    sums = ops.ReduceSum(x, axes=[1], opset=11)
    expected = [X.mean(1, keepdims=True), X.sum(1, keepdims=True)]
    assert_close([mean.numpy(), sums.numpy()], expected, "fp32")


def test_another_number_needs_no_new_program_and_the_cache_holds_no_ddr(node, monkeypatch):
    x = host.to_device(X)
    free_bytes = x.device.free_bytes
    x * 2
    monkeypatch.setattr(operators, "open_model", None)
    np.testing.assert_array_equal((x * 3).numpy(), X * 3)
    assert x.device.free_bytes == free_bytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.Relu(x, x), "Relu got 2 operands; its inputs are X"),
        (lambda x: ops.Add(x, None), 'Add needs its input "B"'),
        (lambda x: ops.Softmax(x, dim=1), 'no attribute "dim"; it has axis'),
        (lambda x: ops.Softmax(x, axis="last"), '"axis" must be INT'),
        (lambda x: ops.Relu(x, outputs=2), "cannot give 2 outputs"),
        (lambda x: ops.Split(x, num_outputs=10**9), "cannot give 1000000000 outputs"),
        (lambda x: ops.Gelu(x, opset=13), "opset 13 does not have Gelu"),
        (lambda x: ops.Concat([x, x], axis=0), "not a list of tensors"),
        (lambda x: ops.Gather(x, host.to_device([9])), "index 9 is out of range"),
        (lambda x: x @ x, r"cannot multiply FP32 \[4,6\] by FP32 \[4,6\]"),
        (lambda x: x + np.ones(6), "is float64, but another is float32; Cast"),
        (lambda _: host.to_device([1]) * 0.5, "int64, which cannot hold 0.5"),
    ],
)
def test_a_bad_call_is_refused_with_the_reason(call, message):
    with pytest.raises(npu.NpuError, match=message):
        call(host.to_device(X))


def test_a_misspelt_operator_gets_a_suggestion():
    with pytest.raises(AttributeError, match="did you mean Softmax"):
        ops.softmax  # noqa: B018
