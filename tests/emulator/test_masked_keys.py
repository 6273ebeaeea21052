"""Fused attention skips the keys that masks hide, but only where that changes no result."""

import ctypes
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import npu
from npu.emulator.jit.llvm.target import load
from npu.emulator.jit.looped import attention, table
from npu.hardware.spec import STCP920
from tests.emulator.conftest import TARGETS
from tests.support.attention import LOWEST, attention_feeds, attention_model, sizes_of
from tests.support.guarded_launches import GuardedProgram


def planned(spelling, cpu="host"):
    compiled = npu.compile(attention_model(spelling))
    with patch.object(table, "_plan", table._plan.__wrapped__):
        return GuardedProgram(compiled.lower_looped(None, STCP920), compiled.weights, TARGETS[cpu])


@cache
def with_and_without_skipping(spelling, cpu):
    with patch.object(attention, "masking_work", return_value=None):
        plain = planned(spelling, cpu)
    return planned(spelling, cpu), plain


def may_skip(program):
    return any(each.name.startswith("masking") for each in program._table.kernels)


def spoil(feeds, rng):
    """With something that a skipped key would have brought into the result."""
    name = rng.choice(list(feeds))
    row = feeds[name][tuple(rng.integers(feeds[name].shape[:2]))][rng.choice([0, -1])]
    where = rng.choice([slice(None), slice(-1, None), slice(40)])
    row[where] = rng.choice([np.nan, np.inf, -np.inf, LOWEST, 0, 1e4, -1e4, 1e30])


@pytest.mark.parametrize("cpu", TARGETS)
@pytest.mark.parametrize("spelling", ["added", "selected", "without NaNs"])
def test_skipping_changes_no_element(spelling, cpu):
    rng, (skipping, plain) = np.random.default_rng(0), with_and_without_skipping(spelling, cpu)
    assert (may_skip(skipping), may_skip(plain)) == (True, False)
    for _ in range(100):
        hidden = rng.choice([LOWEST, -np.inf, -1e4, -200, -101])
        feeds = attention_feeds(rng, *rng.integers(1, (3, 110, 150)).tolist(), hidden=hidden)
        for _ in range(rng.integers(3)):
            spoil(feeds, rng)
        launch = sizes_of(feeds), list(feeds.values())
        np.testing.assert_array_equal(*skipping.run(*launch), *plain.run(*launch))


@pytest.mark.parametrize("hidden", [LOWEST, -np.inf])
@pytest.mark.parametrize("spelling", ["added", "selected", "without NaNs"])
def test_a_row_that_is_masked_throughout_is_as_in_onnxs_reference(spelling, hidden):
    """ONNX Runtime agrees, except that with SVE its softmax of only -inf has no NaNs."""
    feeds = attention_feeds(np.random.default_rng(0), 2, 100, 100, hidden=hidden)
    feeds["mask"][0, :, 7] = feeds["mask"][1] = hidden
    program, _ = with_and_without_skipping(spelling, "host")
    (actual,) = program.run(sizes_of(feeds), list(feeds.values()))
    with np.errstate(invalid="ignore"):
        (expected,) = ReferenceEvaluator(attention_model(spelling)).run(None, feeds)
    np.testing.assert_allclose(actual, expected, 0, 1e-5)


def test_a_job_is_shortened_to_the_keys_that_its_rows_see():
    program, _ = with_and_without_skipping("added", "host")
    (kernel,) = (each for each in program._table.kernels if each.name.startswith("masking"))
    rows, keys, depth = 8, 192, 16
    mask = np.where(np.arange(keys) < 73 + np.arange(rows)[:, None], 0, LOWEST).astype(np.float32)
    ones = np.ones(keys * depth, np.float32)
    operands = [0, mask.ctypes.data, *[ones.ctypes.data] * 3]
    scale = int(np.float32(3).view(np.int32))
    parameters = [rows, keys, *[keys, 1] * 3, scale, depth, depth, depth, keys, depth]
    arguments = [np.array(each, np.int64) for each in (operands, parameters, [0, 0, keys])]
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(load(kernel))(*(x.ctypes.data for x in arguments))
    assert arguments[-1][-1] == 80


@pytest.mark.parametrize(
    "weights_of",
    [
        lambda m, scores, mask: m.Softmax(m.Add(m.Neg(m.Mul(scores, scores)), mask)),
        lambda m, scores, mask: m.Add(m.Softmax(m.Add(scores, mask)), 0.5),
        lambda m, scores, mask: m.Mul(m.Softmax(m.Add(scores, mask)), mask),
        lambda m, scores, mask: m.LogSoftmax(m.Add(scores, mask)),
    ],
)
def test_nothing_is_skipped_unless_a_hidden_key_must_have_no_weight(weights_of):
    def write(m, q, k, v, mask):
        return m.MatMul(weights_of(m, m.MatMul(q, m.Transpose(k, perm=[0, 1, 3, 2])), mask), v)

    assert not may_skip(planned(write))
