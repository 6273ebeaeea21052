"""Real models on real inputs, through the daemon and tritonclient, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from serving.digits import HELD_OUT_PATH, MODEL_PATH
from tests.support import published
from tests.support.daemons import serve
from tests.support.onnx_models import (
    TOLERANCE,
    ModelBuilder,
    assert_close,
    normal,
    oracle,
    relative_error,
)

each_precision = pytest.mark.parametrize(
    ("flags", "tolerance"),
    [((), TOLERANCE["fp32"]), (("--precision", "fp16"), TOLERANCE["fp16"])],
    ids=["default", "fp16"],
)


def worst_error(actual, expected):
    """The largest relative L2 error of any item of the batch."""
    return np.max([relative_error(*pair) for pair in zip(actual, expected, strict=True)])


def test_the_digits_model_agrees_on_every_held_out_digit(daemon):
    with np.load(HELD_OUT_PATH) as digits:
        feeds = {"image": digits["images"]}
    logits = daemon.infer("digits", feeds)["logits"]
    assert worst_error(logits, oracle(MODEL_PATH, feeds)[0]) < TOLERANCE["fp32"]


@pytest.mark.model
@each_precision
def test_minilm_as_published_embeds_a_padded_batch(flags, tolerance):
    feeds = published.minilm_inputs()
    assert not feeds["attention_mask"].all()
    with serve(f"hf://{published.MINILM}", *flags) as daemon:
        embeddings = daemon.infer("all-MiniLM-L6-v2", feeds)["last_hidden_state"]
    error = worst_error(embeddings, oracle(published.minilm_path(), feeds)[0])
    print(f"minilm {flags}: {error:.1e}")
    assert error < tolerance


@pytest.mark.model
@each_precision
def test_resnet50_sees_the_same_in_photographs(flags, tolerance):
    path, feeds = published.resnet50_path(), {"pixel_values": published.photographs()}
    with serve(path, *flags) as daemon:
        logits = daemon.infer("resnet-50", feeds)["logits"]
    expected = oracle(path, feeds)[0]
    error = worst_error(logits, expected)
    print(f"resnet-50 {flags}: {error:.1e}")
    assert error < tolerance
    assert logits.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()


def test_a_loop_and_a_length_from_data_run_in_the_daemon(tmp_path):
    m = ModelBuilder()
    hidden = m.GRU(m.input("x", ["steps", 1, 4]), normal(1, 6, 4), normal(1, 6, 2), hidden_size=2)
    model = m.build(hidden, m.NonZero(m.Greater("x", 0.0)))
    onnx.save(model, tmp_path / "flow.onnx")
    with serve(tmp_path / "flow.onnx") as daemon:
        for feeds in ({"x": normal(5, 1, 4)}, {"x": -np.ones((2, 1, 4), np.float32)}):
            assert_close(daemon.infer("flow", feeds).values(), oracle(model, feeds))
