"""Operands at the edge of what an operator takes, where runtimes tend to differ."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import npu
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.errors import InputError, ModelError
from tests.support.onnx_models import ModelBuilder, normal, oracle

LOWEST = np.finfo(np.float32).min


def run(model, feeds):
    return npu.InferenceSession(model, executor="reference").run(None, feeds)


@pytest.mark.parametrize(
    ("opset", "bounds", "attributes"),
    [(10, [], {"min": 0.0}), (10, [], {"max": 0.0}), (13, [0.0], {}), (13, ["", 0.0], {})],
)
def test_a_missing_bound_of_clip_is_the_largest_finite_number(opset, bounds, attributes):
    m, feeds = ModelBuilder(opset), {"x": np.float32([-np.inf, -1, 1, np.inf])}
    model = m.build(m.Clip(m.input("x", [4]), *bounds, **attributes))
    np.testing.assert_array_equal(run(model, feeds), oracle(model, feeds))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.usefixtures("either_program")
def test_an_empty_axis_has_no_extreme_position(op):
    def compiled(shape):
        m = ModelBuilder()
        return npu.compile(m.build(m.node(op, m.input("x", shape), axis=1, name="best")))

    with pytest.raises(ModelError, match=r'"best".*axis 1 of FP32 \[2,0\] is empty'):
        compiled([2, 0])
    dynamic = compiled(["rows", "columns"])
    assert keeps_rows_independent(dynamic.graph)
    session, x = npu.InferenceSession(dynamic), normal(2, 3)
    expected = getattr(x, op.lower())(1, keepdims=True)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)
    with pytest.raises(InputError, match='columns=0: node "best"'):
        session.run(None, {"x": normal(2, 0)})
    assert session.run(None, {"x": normal(0, 0)})[0].shape == (0, 1)


def test_hardmax_takes_empty_rows():
    m = ModelBuilder()
    (y,) = run(m.build(m.Hardmax(m.input("x", [2, "n"]))), {"x": normal(2, 0)})
    assert y.shape == (2, 0)


@pytest.mark.parametrize("hidden", [None, -np.inf, LOWEST], ids=["false", "infinite", "finite"])
def test_only_false_or_minus_infinity_hides_every_key_of_a_query(hidden):
    is_visible = np.array([[True, False, True], [False] * 3])
    mask = is_visible if hidden is None else np.where(is_visible, 0, hidden).astype(np.float32)
    feeds = {"q": normal(1, 1, 2, 4), "k": normal(1, 1, 3, 4), "v": normal(1, 1, 3, 4, seed=1)}
    m, feeds = ModelBuilder(23), feeds | {"mask": mask}
    model = m.build(m.Attention(*(m.input(name, x.shape, x.dtype) for name, x in feeds.items())))
    (y,) = npu.InferenceSession(model).run(None, feeds)
    np.testing.assert_allclose(y, ReferenceEvaluator(model).run(None, feeds)[0], atol=1e-6)
    expected = feeds["v"][0, 0].mean(0) if hidden == LOWEST else 0
    np.testing.assert_allclose(y[0, 0, 1], expected, atol=1e-6)


IMAGE = np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3) ** 2
SAME = {"auto_pad": "SAME_UPPER"}
# ONNX Runtime gives other results for these. docs/reference/operators.md lists them.
AS_IN_THE_REFERENCE = {
    "Slice": (IMAGE, [[2], [2**63 - 1], [3], [-1]], {}),
    "Resize": (IMAGE, ["", [1, 1, 1.2, 1.2]], {"mode": "linear"}),
    "MaxPool": (IMAGE, [], {"kernel_shape": [2, 2], "dilations": [2, 2], **SAME}),
    "Conv": (normal(1, 1, 8), [normal(1, 1, 1)], {"strides": [4], **SAME}),
    "ArgMax": (np.float32([1, np.nan, 3]), [], {}),
    "NonZero": (np.array(1, np.float32), [], {}),
}


@pytest.mark.parametrize("op", AS_IN_THE_REFERENCE)
def test_where_onnx_runtime_departs_from_the_reference_implementation(op):
    m, (x, others, attributes) = ModelBuilder(), AS_IN_THE_REFERENCE[op]
    model = m.build(m.node(op, m.input("x", x.shape), *others, **attributes))
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_allclose(run(model, {"x": x})[0], expected, 1e-5, strict=True)
