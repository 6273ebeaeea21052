"""Small ONNX models for tests, and ONNX Runtime's answers to them."""

from itertools import count

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

_SUBGRAPHS = count()


class ModelBuilder:
    """`m.Relu(m.input("x", [2, 3]))` adds a node. Arrays given as operands become initializers."""

    def __init__(self, opset=17, prefix=""):
        self.opset, self._prefix = opset, prefix
        self._inputs, self._nodes, self._initializers = [], [], []

    def input(self, name, shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def node(self, op_type, *operands, outputs=1, name=None, **attributes):
        name = name or f"{self._prefix}{op_type.lower()}{len(self._nodes)}"
        results = [f"{name}:{number}" for number in range(outputs)]
        operands = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self._nodes.append(helper.make_node(op_type, operands, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def __getattr__(self, op_type):
        return lambda *operands, **attributes: self.node(op_type, *operands, **attributes)

    def _constant(self, value):
        """Python's floats become FP32, and its integers INT64."""
        array = np.asarray(value)
        if not hasattr(value, "dtype") and array.dtype.kind == "f":
            array = array.astype(np.float32)
        name = f"{self._prefix}c{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def subgraph(self, write, *parameters):
        """`write(builder, *names)` gives its outputs. Each parameter is a (shape, dtype)."""
        inner = ModelBuilder(self.opset, f"g{next(_SUBGRAPHS)}.")
        names = [inner.input(f"{inner._prefix}p{n}", *each) for n, each in enumerate(parameters)]
        return inner.build(*map(inner.Identity, write(inner, *names))).graph

    def build(self, *outputs):
        infos = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "test", self._inputs, infos, self._initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def oracle(model, feeds):
    return oracle_session(model).run(None, feeds)


def oracle_session(model):
    """ONNX Runtime, with its own graph rewrites off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def relative_error(actual, expected):
    """Relative L2."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


# Relative L2 against ONNX Runtime, for each precision.
TOLERANCE = {"fp16": 5e-3, "fp32": 1e-4}


def assert_close(outputs, expected, precision="fp32"):
    for actual, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype.kind == "f":
            assert relative_error(actual, wanted) <= TOLERANCE[precision]
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


def small_classifier(batch="batch"):
    """`x` [batch,3,8,8] through a convolution, a batch norm, pooling and a dense layer."""
    m = ModelBuilder()
    x = m.Conv(m.input("x", [batch, 3, 8, 8]), normal(6, 3, 3, 3, scale=0.2), pads=[1] * 4)
    statistics = normal(6, seed=1), normal(6, seed=2), normal(6, seed=3), 1 + normal(6) ** 2
    x = m.Relu(m.BatchNormalization(x, *statistics))
    x = m.Flatten(m.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    return m.build(m.Softmax(m.Gemm(x, normal(96, 10, scale=0.1), normal(10)), name="y"))


def two_convolutions(batch="batch"):
    """`x` [batch,3,8,8]. The first, which reads an FP32 input, has 2% of the multiply-adds."""
    m = ModelBuilder()
    x = m.Relu(m.Conv(m.input("x", [batch, 3, 8, 8]), normal(32, 3, 1, 1, scale=0.5)))
    return m.build(m.Conv(x, normal(32, 32, 3, 3, scale=0.05)))


def embedding(rows=10):
    """The rows of a table that `ids` [n] names."""
    m = ModelBuilder()
    return m.build(m.Gather(normal(rows, 4), m.input("ids", ["n"], np.int64), name="lookup"))
