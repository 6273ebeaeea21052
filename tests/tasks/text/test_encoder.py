"""Whatever its batch-mates are, a text gets the row that ONNX Runtime gives it alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu.compiler.options import CompileOptions
from npu.errors import InputError, ModelError
from npu.hardware.spec import STCP920
from npu.runtime.programs.cache import ProgramCache
from npu.tasks.text.encoder import RowOptions, Text
from npu.tasks.text.head import POOLINGS, Dense, EncoderSettings
from npu.tasks.text.packing import GROUPS
from tests.support.cards import usage
from tests.support.encoders import (
    POSITIONS,
    VOCABULARY,
    WIDTH,
    alone,
    random_texts,
    text_encoder,
    tiny_encoder,
)
from tests.support.onnx_models import normal
from tests.support.quantisers import int8_oracle_session

MEAN = EncoderSettings("states", ("mean",))
LENGTHS = (3, 17, 3, 1, 40, 17, 2, 5, 6, 7, 8, 9, 3)


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def check_means(model, encoder, texts, tolerance=1e-5):
    oracle = int8_oracle_session(model)
    expected = [alone(oracle, text, "states").mean(0) for text in texts]
    close(encoder.encode(texts), expected, tolerance)


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(ProgramCache, "_add", lambda *_: pytest.fail("a program was compiled"))


@pytest.fixture(scope="module")
def pooling():
    return text_encoder(tiny_encoder(), EncoderSettings("states", POOLINGS, first_position=2))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 3)), min_size=1, max_size=20))
def test_every_pooling_of_any_mix_of_lengths_and_prompts(pooling, shapes):
    oracle = int8_oracle_session(tiny_encoder())
    texts = random_texts([length + prompt for length, prompt in shapes])
    texts = [
        text._replace(options=RowOptions(prompt_tokens=prompt))
        for text, (_, prompt) in zip(texts, shapes, strict=True)
    ]
    for text, row in zip(texts, pooling.encode(texts), strict=True):
        skipped = text.options.prompt_tokens
        x = alone(oracle, text, "states", first_position=2)[skipped:]
        weighted = np.average(x, 0, np.arange(len(x)) + skipped + 1)
        parts = x[0], x.max(0), x.mean(0), x.sum(0) / np.sqrt(len(x)), weighted, x[-1]
        close(row, np.concatenate(parts))


def test_batch_mates_each_have_their_own_dimensions_and_activation():
    model, weight, bias = tiny_encoder(), normal(9, WIDTH), normal(9)
    dense = Dense(weight, bias, "tanh"), Dense(weight[:7, :9])
    encoder = text_encoder(model, EncoderSettings("first", (), dense, "normalise"))
    (text,) = random_texts([6])
    x = np.tanh(alone(int8_oracle_session(model), text, "first") @ weight.T + bias)
    x = x @ weight[:7, :9].T
    cases = {
        RowOptions(): x / np.linalg.norm(x),
        RowOptions(3): x[:3] / np.linalg.norm(x[:3]),
        RowOptions(activation="raw"): x,
        RowOptions(activation="softmax"): np.exp(x) / np.exp(x).sum(),
        RowOptions(1, "sigmoid"): 1 / (1 + np.exp(-x[:1])),
    }
    rows = encoder.encode([text._replace(options=each) for each in cases] + random_texts([2]))
    for row, expected in zip(rows, cases.values(), strict=False):
        close(row, expected)


@pytest.mark.parametrize(
    ("mix", "shares_groups", "max_groups"),
    [
        (
            "t = Transpose<perm=[0, 2, 1]>(x)  u = Conv<pads=[1, 1]>(t, filter) "
            "y = Transpose<perm=[0, 2, 1]>(u)",
            True,
            GROUPS,
        ),
        ("t = ReduceMean<axes=[1]>(x)  y = Mul(x, t)", True, GROUPS),
        ("t = CumSum(x, zero)  y = Tanh(t)", False, GROUPS),
        ("t = ReduceMax(x)  y = Div(x, t)", False, 1),
        (
            "t, u = Split<axis=2>(x)  w = Neg(u)  z = Concat<axis=2>(w, t)  "
            "r = Reshape(z, heads)  p = Transpose<perm=[0, 1, 3, 2]>(r)  y = Reshape(p, joined)",
            True,
            GROUPS,
        ),
    ],
    ids=["convolution", "unmasked mean", "across the batch", "per-tensor scale", "within tokens"],
)
def test_a_model_that_mixes_tokens_or_rows_gives_each_text_its_own_row(
    mix, shares_groups, max_groups, monkeypatch
):
    encoder = text_encoder(model := tiny_encoder(mix=mix), MEAN)
    assert (encoder.shares_groups, encoder.max_groups) == (shares_groups, max_groups)
    forbid_compiling(monkeypatch)
    check_means(model, encoder, random_texts(LENGTHS))


@pytest.mark.parametrize(
    ("ids", "mask", "max_groups"),
    [
        ("int32[batch, length]", "int32[batch, length]", GROUPS),
        ("int64[batch, length]", "float[rows, columns]", GROUPS),
        ("int64[1, length]", "int64[1, length]", 1),
    ],
)
def test_ids_and_masks_may_have_other_types_and_axes(ids, mask, max_groups):
    encoder = text_encoder(model := tiny_encoder(ids, mask), MEAN)
    assert encoder.max_groups == max_groups
    check_means(model, encoder, random_texts(LENGTHS))


def test_fp16_rounds_packed_tokens_as_it_rounds_a_lone_text():
    encoder = text_encoder(tiny_encoder(), MEAN, options=CompileOptions(precision="fp16"))
    texts = random_texts(LENGTHS)
    close(encoder.encode(texts), [encoder.encode([text])[0] for text in texts])


@pytest.mark.parametrize(
    ("ids", "chosen", "message"),
    [
        ("int64[batch, 16]", MEAN, '"input_ids" has a fixed length of 16'),
        ("int64[4, length]", MEAN, '"input_ids" has a fixed batch size of 4'),
        ("int64[batch, length]", EncoderSettings("vector"), 'no output "vector"'),
        ("int64[batch, length]", EncoderSettings("states"), r"floats of \[batch, width\]"),
        ("int64[batch, length]", EncoderSettings("first", ("cls",)), "to pool"),
        ("int64[batch, length]", EncoderSettings("first", (), (Dense(normal(4, 5)),)), "Dense"),
    ],
)
def test_what_cannot_work_is_refused_by_name(ids, chosen, message):
    with pytest.raises(ModelError, match=message):
        text_encoder(tiny_encoder(ids, ids), chosen)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (Text([]), "no tokens"),
        (Text([4, -1]), "-1 is out of range"),
        (Text([2**70]), "out of range"),
        (Text([VOCABULARY]), f"index {VOCABULARY} is out of range"),
        (Text([4, 5], [0]), "2 tokens but 1 token_type_ids"),
        (Text([4], None, RowOptions(0)), "dimensions"),
    ],
)
def test_a_bad_text_is_an_input_error(pooling, text, message):
    with pytest.raises(InputError, match=message):
        pooling.encode([*random_texts([3]), text])


def test_the_longest_text_needs_no_compilation_once_it_is_prepared(monkeypatch):
    """A scan has one program for up to 4,096 elements, and another beyond."""
    model = tiny_encoder(mix="a1 = Constant<value_int=1>()  y = CumSum(x, a1)", positions=4200)
    encoder = text_encoder(model, MEAN)
    encoder.prepare(4200)
    forbid_compiling(monkeypatch)
    assert np.isfinite(encoder.encode(random_texts([4200, 4097, 1]))).all()


def test_one_run_of_unlike_lengths_multiplies_no_more_than_its_texts_alone(use_card, monkeypatch):
    state_dir = use_card(STCP920)
    encoder, texts = text_encoder(tiny_encoder(), MEAN), random_texts((1, 7, 7, 30, POSITIONS))
    forbid_compiling(monkeypatch)

    def macs(*runs):
        before = usage(state_dir).counters.macs
        for each in runs:
            encoder.encode(each)
        return usage(state_dir).counters.macs - before

    apart, padded = macs(*([text] for text in texts)), macs(random_texts([POSITIONS] * len(texts)))
    monkeypatch.setattr(encoder.model, "run", lambda *_: pytest.fail("a group ran apart"))
    assert 0 < macs(texts) <= apart < padded / 4
