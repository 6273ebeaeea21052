"""Fused attention in scheduled programs: whole rows, online softmax and skipped keys."""

from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.hardware.spec import KIB, STCP920
from npu.isa.instructions import Vector
from tests.support.attention import (
    HEADS,
    LOWEST,
    SPELLINGS,
    attention_feeds,
    attention_model,
    sizes_of,
)
from tests.support.onnx_models import oracle

pytestmark = pytest.mark.usefixtures("scheduled")

# 400 keys and values outgrow its L1.
SMALL_CARD = replace(STCP920, l1_data_bytes=48 * KIB, im_bytes=32 * KIB)


def lowered(model, feeds, spec=STCP920, precision=None):
    return npu.compile(model, precision).lower(sizes_of(feeds), spec)


def stores_scores(program, feeds):
    stored = (tensor.size_bytes for group in program.groups for tensor in group.tensors)
    return max(stored) >= 2 * HEADS * feeds["mask"].size


def is_online(program):
    """Only online softmax stores a row's maximum."""
    vectors = (each for each in program.instructions() if isinstance(each, Vector))
    return any(each.steps and each.steps[-1].function == "max" for each in vectors)


def check(model, feeds, precision=None, **options):
    (actual,) = npu.InferenceSession(model, precision, **options).run(None, feeds)
    (expected,) = oracle(model, feeds)
    scale = max(np.nanmax(np.abs(expected)), 1)
    np.testing.assert_allclose(actual, expected, 0, (5e-3 if precision else 1e-5) * scale)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("spec", [STCP920, SMALL_CARD], ids=["whole rows", "online"])
def test_no_spelling_stores_its_scores(spelling, spec, use_card):
    use_card(spec)
    model, feeds = attention_model(spelling), attention_feeds(np.random.default_rng(0), 2, 45, 401)
    program = lowered(model, feeds, spec)
    assert not stores_scores(program, feeds)
    assert is_online(program) == (spec is SMALL_CARD)
    check(model, feeds)


@pytest.mark.parametrize("seed", range(16))
def test_any_sizes_on_either_executor(seed, use_card):
    rng = np.random.default_rng(seed)
    use_card((STCP920, SMALL_CARD)[seed % 2])
    head = dict(zip(("depth", "columns"), rng.choice([1, 8, 32, 40], 2).tolist(), strict=True))
    model = attention_model(rng.choice(["added", "selected", "heads in the batch"]), **head)
    lengths = [int(rng.choice([1, rng.integers(2, most)])) for most in (4, 20)]
    feeds = attention_feeds(rng, *lengths, int(rng.integers(1, 700)), **head)
    check(model, feeds, "fp16" if seed % 3 == 0 else None, executor=("jit", "reference")[seed > 9])


@pytest.mark.parametrize(
    ("spelling", "hidden"),
    [("added", LOWEST), ("added", -np.inf), ("without NaNs", -np.inf), ("operator", -np.inf)],
)
def test_online_softmax_takes_rows_that_start_masked_or_are_all_masked(spelling, hidden, use_card):
    use_card(SMALL_CARD)
    feeds = attention_feeds(np.random.default_rng(0), 1, 3, 500)
    feeds["mask"][:] = hidden
    feeds["mask"][..., 0, 450:] = feeds["mask"][..., 1, :3] = 0
    check(attention_model(spelling), feeds)


def test_a_mask_that_doubles_many_times_is_not_explored_along_every_path():
    def write(m, q, k, v, mask):
        for _ in range(60):
            mask = m.Add(mask, mask)
        return SPELLINGS["added"](m, q, k, v, mask)

    feeds = attention_feeds(np.random.default_rng(0), 1, 5, 9, hidden=-1e-17)
    check(attention_model(write), feeds)


def causal(hidden, padding=None):
    """The graph makes its causal mask from the lengths. `mask` then only marks the padding."""

    def write(m, q, k, v, mask):
        n, keys = (m.Range(0, m.Gather(m.Shape(x), 2), 1) for x in (q, k))
        visible = m.Unsqueeze(m.LessOrEqual(keys, m.Unsqueeze(n, [1])), [0, 1])
        if padding == "joined":
            visible = m.And(visible, m.Equal(mask, 0.0))
        scores = m.MatMul(q, m.Transpose(k, perm=[0, 1, 3, 2]))
        scores = m.Add(m.Mul(scores, 0.3), m.Where(visible, 0.0, hidden))
        return m.MatMul(m.Softmax(m.Add(scores, mask) if padding == "added" else scores), v)

    return attention_model(write)


@pytest.mark.parametrize("spec", [STCP920, SMALL_CARD], ids=["whole rows", "online"])
@pytest.mark.parametrize(
    ("hidden", "padding", "skips"),
    [
        (LOWEST, None, True),
        (-np.inf, "joined", True),
        (-np.inf, "added", True),
        # A query that has only padding before it attends to later keys too.
        (LOWEST, "joined", False),
        (LOWEST, "added", False),
        (-20.0, None, False),
    ],
)
def test_later_keys_are_skipped_only_where_they_cannot_count(
    hidden, padding, skips, spec, use_card
):
    use_card(spec)
    length = 416 if spec is SMALL_CARD else 640
    feeds = attention_feeds(np.random.default_rng(0), 1, length, length)
    feeds["mask"][:] = np.where(np.arange(length) < 5, LOWEST, 0)
    model = causal(hidden, padding)
    dense_macs = lowered(attention_model("added"), feeds, spec).totals.macs
    assert (lowered(model, feeds, spec).totals.macs < 0.7 * dense_macs) == skips
    check(model, feeds)
