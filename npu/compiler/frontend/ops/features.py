"""The tables and counts that front ends for audio and text are made of."""

import numpy as np

from npu.compiler.frontend.operator import Context, element_type, operator
from npu.compiler.frontend.ops.interpolation import summed
from npu.compiler.frontend.ops.positions import counting
from npu.compiler.frontend.ops.slicing import padded
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import Array, DType

_MEL_CORNER_HZ = 700
_MAX_COLUMNS = 1 << 24
_MAX_SKIPS = 256


@operator("MelWeightMatrix")
def mel_weights(b: Context, bands: Node, length: Node, rate: Node, low: Node, high: Node) -> Node:
    (count,), (points,) = b.lengths(bands, "num_mel_bins"), b.lengths(length, "dft_length")
    rate, low, high, spread, parts = (
        b.cast(b.reshape(each, ()), DType.FP64)
        for each in (rate, low, high, b.sizes(points + 1), b.sizes(count + 2))
    )
    # Even steps in mels are even steps in this logarithm.
    low, high = (b.apply("log1p", b.div(each, _MEL_CORNER_HZ)) for each in (low, high))
    pitches = b.add(b.mul(counting(b, count + 2, DType.FP64), b.div(b.sub(high, low), parts)), low)
    hertz = b.mul(b.apply("expm1", pitches), _MEL_CORNER_HZ)
    edges = b.apply("floor", b.div(b.mul(hertz, spread), rate))
    left, centre, right = (b.slice(edges, 0, start, count) for start in range(3))
    bins = counting(b, points // 2 + 1, DType.FP64, 1)
    foot = b.apply("select", b.apply("lt", bins, centre), left, right)
    slope = b.apply("max", b.div(b.sub(bins, foot), b.sub(centre, foot)), 0)
    slope = b.apply("select", b.apply("eq", centre, foot), 0, slope)
    weights = b.apply("select", b.apply("eq", bins, centre), 1, slope)
    return b.convert(weights, element_type(b.attribute("output_datatype", 1)))


@operator("TfIdfVectorizer")
def term_frequencies(b: Context, x: Node) -> Node:
    mode = b.choice("mode", "TF", "IDF", "TFIDF")
    pool, starts = b.required("pool_int64s"), b.required("ngram_counts")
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
    found = padded(b, found, 1, 0, 1, b.constant(0, DType.FP32))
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
