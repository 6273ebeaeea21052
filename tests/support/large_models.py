"""Models of any size whose weights take the usual paths through the compiler.

Each takes `ids` [batch,tokens] and has about `size_bytes` of FP32 weights once it is compiled.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.onnx_models import ModelBuilder

WIDTH = 1024
ROW_BYTES = 4 * WIDTH
IDS = {"ids": np.int64([[3, 1, 4, 1, 5, 9, 2, 6]])}


def weights(rows, seed=0):
    """Uniform, with a variance that keeps a layer's scale."""
    values = np.random.default_rng(seed).random((rows, WIDTH), np.float32)
    values -= 0.5
    values *= (12 / WIDTH) ** 0.5
    return values


def embedded(m, table=None):
    ids = m.input("ids", ["batch", "tokens"], np.int64)
    return m.Gather(weights(16) if table is None else table, ids)


def layers(m, size_bytes, weights_of=lambda m, w: w):
    x = embedded(m)
    for seed in range(size_bytes // (WIDTH * ROW_BYTES)):
        x = m.Tanh(m.MatMul(x, weights_of(m, weights(WIDTH, seed))))
    return x


def transposed_halves(m, size_bytes):
    def stored(m, w):
        return m.Transpose(m.Cast(w.astype(np.float16), to=TensorProto.FLOAT))

    return layers(m, size_bytes, stored)


def constant_nodes(m, size_bytes):
    return layers(m, size_bytes, lambda m, w: m.Constant(value=onnx.numpy_helper.from_array(w)))


def tied_axes(m, size_bytes):
    """It has a general graph too, since two inputs name the same axes."""
    more = m.Gather(weights(16, 1), m.input("more", ["batch", "tokens"], np.int64))
    return m.Add(layers(m, size_bytes), more)


def one_table(m, size_bytes):
    return m.MatMul(embedded(m, weights(size_bytes // ROW_BYTES)), weights(WIDTH))


def one_matrix(m, size_bytes):
    return m.MatMul(embedded(m), m.Transpose(weights(size_bytes // ROW_BYTES - 1)))


def one_quantised_matrix(m, size_bytes):
    rows = size_bytes // ROW_BYTES
    values = np.random.default_rng(0).integers(-127, 128, (rows, WIDTH), np.int8)
    matrix = m.DequantizeLinear(values, np.linspace(1e-4, 1e-3, rows, dtype=np.float32), axis=0)
    return m.MatMul(embedded(m), m.Transpose(matrix))


def save(write, size_bytes, path, is_external):
    """Returns feeds for it. External data is written as it is made, so it may pass 2 GB."""
    m = _ExternalBuilder(path.with_name("weights")) if is_external else ModelBuilder()
    model = m.build(write(m, size_bytes))
    path.write_bytes(model.SerializeToString())
    return {each.name: IDS["ids"] for each in model.graph.input}


class _ExternalBuilder(ModelBuilder):
    def __init__(self, path):
        super().__init__()
        self._path = path
        path.write_bytes(b"")

    def _constant(self, value):
        with self._path.open("ab") as file:
            place = {"location": self._path.name, "offset": file.tell(), "length": value.nbytes}
            value.tofile(file)
        tensor = TensorProto(
            name=f"c{len(self._initializers)}",
            dims=value.shape,
            data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            data_location=TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": str(each)} for key, each in place.items()],
        )
        self._initializers.append(tensor)
        return tensor.name
