"""RNN, GRU and LSTM with seeded choices of their options, against ONNX Runtime."""

import numpy as np
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

SIZE, FEATURES = 6, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {"RNN": ["LeakyRelu"], "GRU": ["HardSigmoid", "Softsign"]}
ACTIVATIONS["LSTM"] = ["HardSigmoid", "ScaledTanh", "Tanh"]


def layer(kind, random):
    def sometimes(value, otherwise=""):
        return value if random.integers(2) else otherwise

    m, is_lstm = ModelBuilder(), kind == "LSTM"
    direction = str(random.choice(["forward", "reverse", "bidirectional"]))
    count, columns = 1 + (direction == "bidirectional"), GATES[kind] * SIZE
    chosen = {"activations": ACTIVATIONS[kind] * count}
    chosen |= {"activation_alpha": [0.3, 0.8] * count, "activation_beta": [0.4, 0.9] * count}
    options = sometimes(chosen, {}) | sometimes({"clip": 0.7}, {})
    own = {"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(kind, {})
    start, lengths = (
        m.input("start", [count, "batch", SIZE]),
        m.input("lengths", ["batch"], np.int32),
    )
    operands = [
        m.input("x", ["steps", "batch", FEATURES]),
        normal(count, columns, FEATURES, seed=1, scale=0.5),
        normal(count, columns, SIZE, seed=2, scale=0.4),
        sometimes(normal(count, 2 * columns, seed=3)),
        sometimes(lengths),
        sometimes(start),
    ]
    operands += [sometimes(m.Neg(start)), sometimes(normal(count, 3 * SIZE))] if is_lstm else []
    options |= sometimes(own, {}) | {"direction": direction, "hidden_size": SIZE}
    return m.build(*m.node(kind, *operands, outputs=2 + is_lstm, **options)), count


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", GATES)
def test_a_layer_takes_any_length_and_batch(kind, seed):
    random = np.random.default_rng([seed, GATES[kind]])
    model, directions = layer(kind, random)
    precision = ("fp16", "fp32")[seed % 2]
    session = npu.InferenceSession(model, precision)
    for steps, batch in ((1, 1), (9, 3)):
        feeds = {
            "x": normal(steps, batch, FEATURES),
            "start": normal(directions, batch, SIZE),
            "lengths": random.integers(1, steps + 1, batch, np.int32),
        }
        assert_close(session.run(None, feeds), oracle(model, feeds), precision)


@pytest.mark.parametrize("kind", GATES)
def test_a_sequence_may_be_empty_but_no_longer_than_the_input(kind):
    m, columns, states = ModelBuilder(), GATES[kind] * SIZE, 1 + (kind == "LSTM")
    weights = normal(2, columns, FEATURES), normal(2, columns, SIZE)
    x, lengths = m.input("x", [3, 2, FEATURES]), m.input("lengths", [2], np.int32)
    operands = x, *weights, "", lengths, *[normal(2, 2, SIZE)] * states
    options = {"direction": "bidirectional", "hidden_size": SIZE}
    model = m.build(*m.node(kind, *operands, outputs=1 + states, **options))
    session = npu.InferenceSession(model, executor="reference")
    feeds = {"x": normal(3, 2, FEATURES), "lengths": np.int32([0, 3])}
    assert_close(session.run(None, feeds), oracle(model, feeds))
    for wrong in (-1, 4):
        with pytest.raises(npu.errors.InputError, match="sequence_lens must be from 0 to"):
            session.run(None, feeds | {"lengths": np.int32([2, wrong])})
