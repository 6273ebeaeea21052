"""Small models whose inputs share the names of axes that may differ, and requests for them."""

import numpy as np

from tests.support.onnx_models import ModelBuilder, normal

WIDTH = 64


def scorer():
    """Rows are independent while the batches are equal. `keys` may have one row for all."""
    m = ModelBuilder()
    queries, keys = (m.input(name, ["batch", "length", WIDTH]) for name in ("queries", "keys"))
    projected = m.MatMul(queries, normal(WIDTH, WIDTH, scale=WIDTH**-0.5))
    return m.build(m.MatMul(projected, m.Transpose(keys, perm=[0, 2, 1]), name="scores"))


def scorer_feeds(queries=(1, 3), keys=(1, 3), seed=0):
    return {
        "queries": normal(*queries, WIDTH, seed=seed),
        "keys": normal(*keys, WIDTH, seed=seed + 100),
    }


def masked():
    """It uses a difference of lengths, which is a constant while they are tied."""
    m = ModelBuilder()
    ids, mask = (
        m.input("ids", ["batch", "sequence"], np.int64),
        m.input("mask", ["batch", "sequence"]),
    )
    past = m.Sub(m.Shape(mask, start=1), m.Shape(ids, start=1))
    own = m.Unsqueeze(m.Slice(mask, past, [2**62], [1]), [2])
    scale = m.Cast(m.Add(past, [1]), to=1)
    return m.build(m.Div(m.Mul(m.Gather(normal(10, 4), ids), own), scale))


def masked_feeds(tokens, mask_length):
    return {"ids": np.arange(2 * tokens).reshape(2, tokens) % 10, "mask": normal(2, mask_length)}


def merged_decoder():
    """As optimum merges one: the first step has an empty cache, named like the source."""
    m = ModelBuilder()
    token, source = m.input("token", ["batch", 1, 8]), m.input("source", ["batch", "frames", 8])
    cache, use_cache = m.input("cache", ["batch", "frames", 8]), m.input("use_cache", [1], bool)
    keys = m.If(
        use_cache,
        then_branch=m.subgraph(lambda _: [cache]),
        else_branch=m.subgraph(lambda b: [b.MatMul(source, normal(8, 8))]),
    )
    weights = m.Softmax(m.MatMul(token, m.Transpose(keys, perm=[0, 2, 1])))
    return m.build(m.MatMul(weights, keys), keys)


def cached_step():
    """Its mask's axis has a formula for a name, as in optimum's decoders."""
    m = ModelBuilder()
    past, new = m.input("past", ["batch", "past_length", 4]), m.input("new", ["batch", 1, 4])
    mask = m.input("mask", ["batch", "past_length + 1", 1])
    return m.build(m.Mul(m.Concat(past, new, axis=1), mask))
