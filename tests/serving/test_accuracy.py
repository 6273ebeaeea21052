"""Real models on real inputs, through the daemon and tritonclient, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from serving.digits import HELD_OUT_PATH, MODEL_PATH
from tests import published
from tests.serving.daemons import serve

DEFAULT_TOLERANCE = 5e-3

each_precision = pytest.mark.parametrize(
    ("flags", "tolerance"),
    [((), DEFAULT_TOLERANCE), (("--precision", "fp32"), 1e-4)],
    ids=["default", "fp32"],
)


def oracle(path, feeds):
    (output,) = onnxruntime.InferenceSession(path).run(None, feeds)
    return output


def worst_error(actual, expected):
    """The largest relative L2 error of any item of the batch."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    pairs = zip(actual, expected, strict=True)
    return np.max(
        [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]
    )


def test_the_digits_model_agrees_on_every_held_out_digit(daemon):
    with np.load(HELD_OUT_PATH) as digits:
        feeds = {"image": digits["images"]}
    logits = daemon.infer("digits", feeds)["logits"]
    assert worst_error(logits, oracle(MODEL_PATH, feeds)) < DEFAULT_TOLERANCE


@pytest.mark.model
@each_precision
def test_minilm_as_published_embeds_a_padded_batch(flags, tolerance):
    feeds = published.minilm_inputs()
    assert not feeds["attention_mask"].all()
    with serve(f"hf://{published.MINILM}", *flags) as daemon:
        embeddings = daemon.infer("all-MiniLM-L6-v2", feeds)["last_hidden_state"]
    assert worst_error(embeddings, oracle(published.minilm_path(), feeds)) < tolerance


@pytest.mark.model
@each_precision
def test_resnet50_sees_the_same_in_photographs(flags, tolerance):
    path, feeds = published.resnet50_path(), {"pixel_values": published.photographs()}
    with serve(path, *flags) as daemon:
        logits = daemon.infer("resnet-50", feeds)["logits"]
    expected = oracle(path, feeds)
    assert worst_error(logits, expected) < tolerance
    assert logits.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
