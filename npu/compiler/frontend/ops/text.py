"""Text features: counts of n-grams."""

import numpy as np

from npu.compiler.frontend.common.interpolation import summed
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import Array, DType

_MAX_COLUMNS = 1 << 24
_MAX_SKIPS = 256


@operator("TfIdfVectorizer", strings=True)
def term_frequencies(b: Context, x: Node) -> Node:
    mode = b.choice("mode", "TF", "IDF", "TFIDF")
    pool = b.required("pool_strings" if b.is_string(0) else "pool_int64s")
    pool, starts = b.string_indices(pool) if b.is_string(0) else pool, b.required("ngram_counts")
    columns, skips = b.required("ngram_indexes"), b.required("max_skip_count")
    lengths = range(b.required("min_gram_length"), b.required("max_gram_length") + 1)
    if max(columns) >= _MAX_COLUMNS or skips > _MAX_SKIPS:
        raise ValueError(f"at most {_MAX_COLUMNS} columns and {_MAX_SKIPS} skips are supported")
    rows = b.cast(b.with_rank(x, 2), DType.INT64)
    counts = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        grams = np.reshape(pool[start:end], (-1, length))
        total = b.broadcast(b.constant(0, DType.FP32), (rows.shape[0], len(grams)))
        if length in lengths:
            for gap in range(1, 2 if length == 1 else skips + 2):
                total = b.add(total, _occurrences(b, rows, grams, gap))
        counts.append(total)
    found = b.concat(counts, 1)
    found = b.apply("min", found, 1) if mode == "IDF" else found
    weights = b.attribute("weights")
    if mode != "TF" and weights:
        found = b.mul(found, b.constant(weights, DType.FP32))
    if len(set(columns)) != found.shape[1] or min(columns) < 0:
        raise ValueError("each n-gram needs an index of its own")
    sources = np.full(max(columns) + 1, len(columns))  # A column of no n-gram reads the padding.
    sources[columns] = range(len(columns))
    found = b.pad_axis(found, 1, 0, 1, b.constant(0, DType.FP32))
    y = b.call("Gather", found, b.constant(sources, DType.INT64), axis=1)
    return b.reshape(y, (*x.shape[:-1], len(sources)))


def _occurrences(b: Context, rows: Node, grams: Array, gap: int) -> Node:
    """How often each row has each n-gram, with its items `gap` apart."""
    (batch, width), length = rows.shape, grams.shape[1]
    places = dims.maximum(width - (length - 1) * gap, 0)
    matches = b.constant(True, DType.BOOL)
    for at in range(length):
        items = b.reshape(b.slice(rows, 1, at * gap, places), (batch, places, 1))
        wanted = b.constant(grams[:, at], DType.INT64)
        matches = b.apply("and", matches, b.apply("eq", items, wanted))
    return summed(b, b.cast(matches, DType.FP32), 1)
