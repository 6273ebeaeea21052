"""Attention of three heads with `n` queries and `m` keys, as various exporters write it."""

import numpy as np

from tests.support.onnx_models import ModelBuilder

HEADS, LOWEST = 3, float(np.finfo(np.float32).min)


def _scores(m, q, k):
    return m.MatMul(q, m.Transpose(k, perm=[0, 1, 3, 2]))


def _added(m, q, k, v, mask):
    return m.MatMul(m.Softmax(m.Add(m.Div(_scores(m, q, k), 3.0), mask)), v)


def _selected(m, q, k, v, mask):
    scores = m.Where(m.Less(mask, -100.0), mask, m.Mul(_scores(m, q, k), 0.3))
    return m.MatMul(m.Softmax(scores), v)


def _without_nans(m, q, k, v, mask):
    """PyTorch's scaled_dot_product_attention."""
    weights = m.Softmax(m.Add(_scores(m, m.Mul(q, 0.5), m.Mul(k, 0.5)), mask))
    return m.MatMul(m.Where(m.IsNaN(weights), 0.0, weights), v)


def _heads_in_the_batch(m, q, k, v, mask):
    """BART's: the products and the softmax have three axes, and the mask is added on four."""

    def flat(x):
        return m.Reshape(x, m.Concat([-1], m.Shape(x, start=2), axis=0))

    def by_head(x):
        return m.Reshape(x, m.Concat(m.Shape(q, end=2), m.Shape(x, start=1), axis=0))

    scores = m.Mul(m.MatMul(flat(q), m.Transpose(flat(k), perm=[0, 2, 1])), 0.3)
    return by_head(m.MatMul(m.Softmax(flat(m.Add(by_head(scores), mask))), flat(v)))


def _einsum(m, q, k, v, mask):
    scores = m.Add(m.Einsum(q, k, equation="bhnd,bhmd->bhnm"), mask)
    powers = m.Exp(m.Sub(scores, m.ReduceMax(scores, axes=[-1])))
    return m.Einsum(m.Div(powers, m.ReduceSum(powers, [-1])), v, equation="bhnm,bhmd->bhnd")


def _capped(m, q, k, v, mask):
    """Gemma's, here with a gate on the result."""
    scores = m.Mul(m.Tanh(m.Div(_scores(m, q, k), 5.0)), 5.0)
    return m.Mul(m.MatMul(m.Softmax(m.Add(scores, mask)), v), m.ReduceMean(q, axes=[-1]))


def _one_head_of_keys(m, q, k, v, mask):
    return _added(m, q, *(m.Slice(x, [0], [1], [1]) for x in (k, v)), mask)


def _operator(m, q, k, v, mask):
    m.opset = 23
    return m.Attention(q, k, v, mask)


SPELLINGS = {
    "added": _added,
    "selected": _selected,
    "without NaNs": _without_nans,
    "heads in the batch": _heads_in_the_batch,
    "einsum": _einsum,
    "capped": _capped,
    "one head of keys": _one_head_of_keys,
    "operator": _operator,
}


def attention_model(spelling, depth=16, columns=16):
    """`spelling` is a function, or the name of one."""
    m = ModelBuilder()
    shapes = {"q": ("n", depth), "k": ("m", depth), "v": ("m", columns)}
    operands = [m.input(name, ["b", HEADS, *shape]) for name, shape in shapes.items()]
    write = SPELLINGS.get(spelling, spelling)
    return m.build(write(m, *operands, m.input("mask", ["b", 1, "n", "m"])))


def attention_feeds(rng, batch, queries, keys, depth=16, columns=16, hidden=LOWEST):
    """The mask is causal, and each item has padding at its end."""
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, columns)}
    feeds = {
        name: rng.standard_normal((batch, HEADS, *x), np.float32) for name, x in shapes.items()
    }
    ends = np.arange(queries)[:, None] + 1 + max(keys - queries, 0)
    ends = np.minimum(ends, rng.integers(1, keys + 1, (batch, 1, 1, 1)))
    return feeds | {"mask": np.where(np.arange(keys) < ends, 0, hidden).astype(np.float32)}


def sizes_of(feeds):
    batch, _, queries, keys = feeds["mask"].shape
    return {"b": batch, "n": queries, "m": keys}
