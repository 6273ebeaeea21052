"""Models with random weights and free lengths, as bytes for `tests.support.exports`."""

from itertools import count

from tests.support.onnx_models import ModelBuilder, normal

UNITS = 64
LAYERS, HEADS = 6, 8
# Weights grow with the square of the width: 10.2 times, from 28 to 288 MiB.
NARROW, WIDE = 320, 1024


def _recurrent(op_type, gates, **attributes):
    m = ModelBuilder()
    weights = (normal(1, gates * UNITS, UNITS, seed=seed, scale=UNITS**-0.5) for seed in (1, 2))
    bias = normal(1, 2 * gates * UNITS, seed=3, scale=0.1)
    x = m.input("x", ["steps", "batch", UNITS])
    y = m.node(op_type, x, *weights, bias, hidden_size=UNITS, **attributes)
    return m.build(y).SerializeToString()


def random_lstm():
    return _recurrent("LSTM", gates=4)


def random_gru():
    return _recurrent("GRU", gates=3, linear_before_reset=1)  # As torch exports it.


def _transformer(width):
    """`x` is [batch, tokens, width]. No two weights are alike, so none can be shared."""
    m, seeds = ModelBuilder(), count(1)

    def weights(*shape, scale):
        return normal(*shape, seed=next(seeds), scale=scale)

    def dense(x, inputs=width, outputs=width):
        product = m.MatMul(x, weights(inputs, outputs, scale=inputs**-0.5))
        return m.Add(product, weights(outputs, scale=0.1))

    def heads(x, order):
        return m.Transpose(m.Reshape(dense(x), [0, 0, HEADS, width // HEADS]), perm=order)

    def add_and_norm(x, y):
        return m.LayerNormalization(m.Add(x, y), 1 + weights(width, scale=0.1))

    x = m.input("x", ["batch", "tokens", width])
    for _ in range(LAYERS):
        scores = m.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
        shares = m.Softmax(m.Mul(scores, (width // HEADS) ** -0.5))
        mixed = m.Transpose(m.MatMul(shares, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = add_and_norm(x, dense(m.Reshape(mixed, [0, 0, width])))
        x = add_and_norm(x, dense(m.Relu(dense(x, outputs=4 * width)), inputs=4 * width))
    return m.build(x).SerializeToString()


def narrow_transformer():
    return _transformer(NARROW)


def wide_transformer():
    return _transformer(WIDE)
