import pytest

import npu
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.compiler.frontend.common.indices import counting, flattened, rows_at
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Input
from npu.isa import dims
from npu.isa.dtypes import DType
from tests.support import published
from tests.support.onnx_models import ModelBuilder, normal, small_classifier


def independent(write):
    m = ModelBuilder()
    model = m.build(write(m, m.input("x", ["n", 4])))
    return keeps_rows_independent(npu.compile(model).graph)


@pytest.mark.parametrize(
    "write",
    [
        lambda m, x: m.Softmax(m.MatMul(x, normal(4, 3))),
        lambda m, x: m.Transpose(m.Tanh(m.MatMul(normal(3, 4), m.Transpose(x)))),
        lambda m, x: m.Reshape(m.Softmax(m.Reshape(x, [-1, 2])), [-1, 4]),
        lambda m, x: m.Concat(x, m.Expand(1.0, m.Shape(x)), axis=1),
        lambda m, x: m.Gather(normal(9, 2), m.ArgMax(x, axis=1)),
        lambda m, x: m.CumSum(x, 1, reverse=1),
        lambda m, x: m.TopK(x, [2], outputs=2)[1],
    ],
)
def test_rows_that_stay_apart(write):
    assert independent(write)


@pytest.mark.parametrize(
    "write",
    [
        lambda m, x: m.Div(x, m.ReduceMax(x)),  # As dynamic quantisation scales.
        lambda m, x: m.Softmax(x, axis=0),
        lambda m, x: m.CumSum(x, 0),
        lambda m, x: m.TopK(x, m.Shape(x, end=1), axis=0, outputs=2)[1],
        lambda m, x: m.ScatterND(x, m.ArgMax(x, axis=1), x),
        lambda m, x: m.MatMul(m.MatMul(x, m.Transpose(x)), x),
        lambda m, x: m.Slice(x, [-1], [-(2**62)], [0], [-1]),
        lambda m, x: m.Gather(x, m.ArgMax(x, axis=1, keepdims=0)),
        lambda m, x: m.Reshape(m.Transpose(x), [-1, 4]),
        lambda m, x: m.Transpose(m.Reshape(x, [4, -1])),
        lambda m, x: m.Mul(x, m.Cast(m.Size(x), to=1)),
        lambda m, x: m.Range(0, m.Gather(m.Shape(x), 0), 1),
        lambda m, x: m.Slice(m.Concat(x, x, axis=0), [0], [2**62], [0], [2]),
        lambda m, x: m.Reshape(x, [-1]),
        lambda m, x: m.Add(x, m.input("y", ["m", 4])),
    ],
)
def test_rows_that_may_mix(write):
    assert not independent(write)


def test_a_fixed_batch_cannot_be_joined():
    assert keeps_rows_independent(npu.compile(small_classifier()).graph)
    assert not keeps_rows_independent(npu.compile(small_classifier(batch=1)).graph)


@pytest.mark.model
@pytest.mark.parametrize("path", [published.minilm_path, published.resnet50_path])
def test_published_models_can_be_batched(path):
    assert keeps_rows_independent(npu.compile(path()).graph)


@pytest.mark.parametrize(
    ("stride", "last_column", "is_output", "expected"),
    [(4, 3, False, True), (4, 4, False, False), (3, 3, False, False), (4, 3, True, False)],
)
def test_a_lookup_in_the_flattened_batch(stride, last_column, is_output, expected):
    """It must keep within each row, and the rows' numbers must have no other use."""
    b, rows = Builder("lookup"), dims.symbol("n")
    x = b.emit(Input("x", DType.INT32, (rows, 4)))
    starts = b.mul(counting(b, rows, DType.INT32, 1), stride)
    places = b.add(starts, b.apply("min", b.apply("and", x, 7), last_column))
    outputs = {"y": rows_at(b, flattened(b, x), places)} | ({"z": starts} if is_output else {})
    assert keeps_rows_independent(Graph((x,), outputs)) is expected
