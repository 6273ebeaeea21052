"""Models with something to find."""

import numpy as np

from tests.support.onnx_models import ModelBuilder, normal

# For `logarithm`, whose node "log" makes one NaN of the bad input: in row 0 and column 1.
GOOD = {"x": 1 + np.abs(normal(4, 16))}
BAD = {"x": GOOD["x"].copy()}
BAD["x"][0, :4] = 3, 0.25, 1, 2


def logarithm():
    m = ModelBuilder()
    x = m.MatMul(m.input("x", ["n", 16]), np.eye(16, dtype=np.float32), name="dense")
    x = m.Log(m.Add(m.Relu(x, name="relu"), -0.5, name="shift"), name="log")
    return m.build(m.MatMul(x, normal(16, 4), name="head"))
