"""Small models whose values come near the end of FP16's range."""

import numpy as np

from tests.support.onnx_models import ModelBuilder, normal

# For `residual_network`. With the large one, its node "residual" overflows, and no other.
SMALL = {"x": normal(4, 16)}
LARGE = {"x": SMALL["x"] + np.float32(70_000) * (np.arange(16) == 3)}


def residual_network(batch="n"):
    m = ModelBuilder()
    x = m.input("x", [batch, 16])
    hidden = m.Relu(m.MatMul(x, normal(16, 32, scale=0.01)))
    x = m.Add(m.MatMul(hidden, normal(32, 16, scale=0.1), name="down"), x, name="residual")
    return m.build(m.MatMul(x, normal(16, 4, seed=1, scale=0.1), name="head"))


def decomposed_layer_norm():
    """Between two products, as exporters write it before opset 17."""
    m = ModelBuilder(opset=13)
    x = m.MatMul(m.input("x", ["n", 32]), normal(32, 32, scale=0.2))
    centred = m.Sub(x, m.ReduceMean(x, axes=[-1]))
    variance = m.ReduceMean(m.Pow(centred, 2.0, name="square"), axes=[-1])
    return m.build(m.MatMul(m.Div(centred, m.Sqrt(m.Add(variance, 1e-5))), normal(32, 4)))
