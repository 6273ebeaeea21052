"""Small models to serve, in ONNX's text format."""

import numpy as np
import onnx

from serving.core.tensors import ALL_DTYPES
from tests.support.onnx_models import ModelBuilder

# Those that JSON can carry as numbers, and that the model `echo` takes.
DTYPES = {name: dtype for name, dtype in ALL_DTYPES.items() if dtype.kind in "biuf"}
TABLE = np.arange(20, dtype=np.float32).reshape(5, 4)


def model(graph, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    for name, tensor in weights.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(tensor, name))
    return parsed


def arithmetic():
    return model("""
        arithmetic (float[n,3] a, float[n,3] b) => (float[n,3] sum, float[n,3] product) {
            sum = Add (a, b)
            product = Mul (a, b)
        }""")


def lookup():
    graph = "lookup (int64[n] ids) => (float[n,4] rows) { rows = Gather (table, ids) }"
    return model(graph, table=TABLE)


def rename():
    """Each "a" becomes "é", and any other string comes back."""
    return model("""
        rename (string[n,1] old) => (string[n,1] new) {
            a = Constant <value_string = "a"> ()
            e = Constant <value_string = "é"> ()
            is_a = Equal (old, a)
            new = Where (is_a, e, old)
        }""")


def wide():
    """A large answer to a small request: 4 KiB for each id."""
    graph = "wide (int64[n] ids) => (int8[n,4096] rows) { rows = Gather (table, ids) }"
    return model(graph, table=np.zeros((1, 4096), np.int8))


def times(factor, length=1):
    graph = f"times (float[{length}] x) => (float[{length}] y) {{ y = Mul (x, factor) }}"
    return model(graph, factor=np.array(factor, np.float32))


def echo():
    """For each datatype, such as INT8, an input `in_INT8` that comes back as `out_INT8`."""
    nodes, inputs, outputs = [], [], []
    for datatype, dtype in DTYPES.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        nodes.append(onnx.helper.make_node("Identity", [f"in_{datatype}"], [f"out_{datatype}"]))
        inputs.append(onnx.helper.make_tensor_value_info(f"in_{datatype}", element, [2]))
        outputs.append(onnx.helper.make_tensor_value_info(f"out_{datatype}", element, [2]))
    graph = onnx.helper.make_graph(nodes, "echo", inputs, outputs)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])


def cube():
    """Much work and memory for a small request: `row` times its n by n outer product, squared."""
    return model("""
        cube (float[1,n] row) => (float[1,n] result) {
            column = Transpose (row)
            outer = Mul (column, row)
            squared = MatMul (outer, outer)
            result = MatMul (row, squared)
        }""")


def spin():
    """A loop with no end, until the limit on trips."""
    m = ModelBuilder()
    parameters = ([], np.int64), ([], np.bool_), ([1],)
    body = m.subgraph(lambda g, trip, going, y: [going, g.Neg(y)], *parameters)
    return m.build(m.Loop("", np.array(True), m.input("x", [1]), body=body))


def top():
    """A small answer to a large request."""
    return model("top (float[n] x) => (float[1] y) { y = ReduceMax (x) }")


def busy():
    """It multiplies `x` by the identity `trips` times. 100,000 trips take many minutes."""
    graph = """
        busy (float[1] x, int64[1] trips) => (float[1,1] y) {
            count = Squeeze (trips)
            start = Expand (x, shape)
            end = Loop (count, always, start) <body = trip (
                int64 i, bool going, float[1024,512] state
            ) => (bool goes_on, float[1024,512] product) {
                goes_on = Identity (going)
                product = MatMul (state, identity)
            }>
            y = ReduceMax (end)
        }"""
    identity = np.eye(512, dtype=np.float32)
    return model(graph, shape=np.array([1024, 512]), always=np.array(True), identity=identity)


def save(folder, *models):
    """Each model's file, named after its graph."""
    paths = [folder / f"{each.graph.name}.onnx" for each in models]
    for each, path in zip(models, paths, strict=True):
        onnx.save(each, path)
    return paths
