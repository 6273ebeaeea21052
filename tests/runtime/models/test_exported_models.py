"""Torch's exports on real inputs, at two shapes each, against ONNX Runtime.

Those marked `large` run under `make large-test`, which with `ARGS=-s` shows each error.
"""

import numpy as np
import pytest

import npu
from tests.support import published
from tests.support.exports import exported
from tests.support.generation import generate
from tests.support.onnx_models import oracle, oracle_session, relative_error

pytestmark = pytest.mark.model
large = pytest.mark.large


def sentences():
    return [published.minilm_inputs(), published.minilm_inputs(published.SENTENCES[3:4], 128)]


def photographs():
    return [{"pixel_values": published.photographs()[:count]} for count in (1, 4)]


def speech():
    features = published.speech(published.SENTENCES[2:])
    return [{"input_features": each} for each in (features[:1], features[1:])]


def digits():
    rows, _ = published.digit_rows(held_out=True)
    return [{"rows": rows}, {"rows": rows[:3].repeat(4, axis=1)}]


def digit_pictures():
    rows, _ = published.digit_rows(held_out=True)
    sizes = (published.digit_pictures(rows[:60]), published.digit_pictures(rows[:2], 48, 40))
    return [{"pixel_values": each} for each in sizes]


def worst_error(actual, expected):
    """Of any item of the batch."""
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("digits_lstm", digits),
        ("digits_mobilenet", digit_pictures),
        pytest.param("bert_base", sentences, marks=large),  # MiniLM has BERT's vocabulary.
        pytest.param("vit_base", photographs, marks=large),
        pytest.param("whisper_tiny_encoder", speech, marks=large),
    ],
)
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("fp16", 1e-2)])
def test_a_model_is_right(name, inputs, precision, tolerance, caplog):
    session = npu.InferenceSession(exported(name), precision)
    for feeds in inputs():
        error = max(map(worst_error, session.run(None, feeds), oracle(exported(name), feeds)))
        print(f"{name} {precision} {next(iter(feeds.values())).shape}: {error:.1e}")
        assert error < tolerance
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "inputs"), [("digits_lstm", digits), ("digits_mobilenet", digit_pictures)]
)
def test_a_model_that_is_trained_here_has_learnt_its_digits(name, inputs):
    (logits,), (_, labels) = (
        oracle(exported(name), inputs()[0]),
        published.digit_rows(held_out=True),
    )
    assert np.mean(logits.argmax(1) == labels[: len(logits)]) > 0.75


@large
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("fp16", 2e-2)])
def test_distilgpt2s_logits_are_right(precision, tolerance):
    session = npu.InferenceSession(exported("distilgpt2"), precision)
    for sentence in published.SENTENCES[2:4]:
        feeds = published.gpt2_inputs(sentence)
        both = session.run(None, feeds)[0], oracle(exported("distilgpt2"), feeds)[0]
        error = relative_error(*(each - each.mean(-1, keepdims=True) for each in both))
        print(f"distilgpt2 {precision} {feeds['input_ids'].shape}: {error:.1e}")
        assert error < tolerance


@large
def test_distilgpt2_writes_the_same_tokens_with_its_cache():
    path, feeds = (
        exported("distilgpt2"),
        published.gpt2_inputs("The history of the printing press begins"),
    )
    ours, theirs = npu.InferenceSession(path), oracle_session(path)
    tokens = generate(ours, feeds, 20)
    assert tokens == generate(theirs, feeds, 20)
    assert len(set(tokens)) > 10
