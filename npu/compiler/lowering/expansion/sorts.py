"""Writes sorts as bitonic networks of elementwise nodes, once a bound on their lengths is known.

An element becomes integers that compare as it should: a key, and then its position, which makes the
sort stable. They are held as [place in a sorted run, sorted runs, rows]. The places lie in
bit-reversed order, so the pairs that are compared most often are the furthest apart, and nearly
every stage works on long stretches of contiguous memory.
"""

import math
from collections.abc import Sequence

import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Iota, Sort, fixed
from npu.isa import dims
from npu.isa.dims import Estimate
from npu.isa.dtypes import DType

# One INT64 with both the key and the position or, for a key of 64 bits, one for each.
_Words = Sequence[Node]

_POSITION_BITS = 32
_LAST = np.iinfo(np.int64).max


def expand_sorts(graph: Graph, bound: Estimate = dims.typical) -> Graph:
    """sort(x: [2])  ->  a, b = key(x) << 32 | [0, 1]; concat(min(a, b), max(a, b)) & 0xFFFFFFFF

    The network is made for the `bound` of the length and of the count, and fed padding up to it.
    """

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(node.op, Sort):
            return node.with_inputs(inputs)
        b, shape = Builder(node.origin), fixed(node.shape)
        if math.prod(shape) == 0:
            return b.broadcast(b.constant(0, DType.INT64), shape)
        rows = b.reshape(inputs[0], (math.prod(shape[:-1]), inputs[0].shape[-1]))
        words = _words(b, b.transpose(rows, (1, 0)), node.op.descending)
        first = _first_positions(b, words, bound(rows.shape[1]), bound(shape[-1]))
        return b.reshape(b.transpose(b.slice(first, 0, 0, shape[-1]), (1, 0)), shape)

    return graph.rewrite(rule) if graph.has(Sort) else graph


def _key(b: Builder, x: Node) -> Node:
    """Signed integers in the same order. The two zeros are equal, and NaN is above all else."""
    signed = DType.INT64 if x.dtype.size_bytes == 8 else DType.INT32
    limits = np.iinfo(signed.numpy)
    if x.dtype.kind == "f":
        bits = b.bitcast(x, signed)
        size = b.apply("and", bits, limits.max)
        ordered = b.apply("select", b.apply("lt", bits, 0), b.apply("neg", size), size)
        return b.apply("select", b.apply("eq", x, x), ordered, limits.max)
    key = b.cast(x, signed)
    return b.apply("xor", key, limits.min) if x.dtype.kind == "u" else key


def _words(b: Builder, x: Node, descending: bool) -> _Words:
    """For `x`, which is [elements, rows]."""
    key = b.apply("not", _key(b, x)) if descending else _key(b, x)
    length = x.shape[0]
    if isinstance(length, int):
        positions = b.constant(np.arange(length), DType.INT64)
    else:
        positions = b.emit(Iota(length))
    positions = b.reshape(positions, (length, 1))
    if key.dtype is DType.INT64:
        return key, b.broadcast(positions, x.shape)
    return (b.apply("or", b.apply("shl", b.cast(key, DType.INT64), _POSITION_BITS), positions),)


def _first_positions(b: Builder, words: _Words, length: int, count: int) -> Node:
    """Top-k: makes sorted runs of at least `count`, then keeps the lower half of each two."""
    rows = words[0].shape[1]
    bits = (count - 1).bit_length()
    run = 1 << bits
    runs = -(-length // run)
    words = [_padded(b, each, 0, run * runs) for each in words]
    for level in range(bits):
        merged = _stage(b, words, level, mirrored=True)
        words = _bitonic_merge(b, merged, level)
    while runs > 1:
        words = [b.reshape(each, (run, runs, rows)) for each in words]
        runs = -(-runs // 2)
        lower, _ = _exchange(b, [_padded(b, each, 1, 2 * runs) for each in words], run, True)
        words = _bitonic_merge(b, lower, bits)
    positions = b.apply("and", words[-1], (1 << _POSITION_BITS) - 1)
    # All the bits as axes could be more than a tensor may have, so they are reversed one by one.
    for done in range(bits - 1):
        halves = b.reshape(positions, (2, run >> done + 1, rows * (1 << done)))
        positions = b.transpose(halves, (1, 0, 2))
    return b.reshape(positions, (run, rows))


def _padded(b: Builder, x: Node, axis: int, length: int) -> Node:
    return b.pad_axis(x, axis, 0, length - x.shape[axis], b.constant(_LAST, DType.INT64))


def _bitonic_merge(b: Builder, words: _Words, bits: int) -> _Words:
    """Sorts bitonic sequences of 2**bits elements."""
    for level in reversed(range(bits)):
        words = _stage(b, words, level, mirrored=False)
    return words


def _stage(b: Builder, words: _Words, level: int, mirrored: bool) -> _Words:
    sides = zip(*_exchange(b, words, 1 << level, mirrored), strict=True)
    return [b.concat(pair, 1) for pair in sides]


def _exchange(b: Builder, words: _Words, run: int, mirrored: bool) -> tuple[_Words, _Words]:
    """The lesser and the greater of each pair of [run, 2, rest]. `mirrored` turns the second."""
    rest = math.prod(fixed(words[0].shape)) // (2 * run)
    pairs = [b.reshape(each, (run, 2, rest)) for each in words]
    ours, theirs = ([b.slice(each, 1, side, 1) for each in pairs] for side in range(2))
    if mirrored:
        theirs = [b.reverse(each, 0) for each in theirs]
    if len(words) == 1:
        return [b.apply("min", *ours, *theirs)], [b.apply("max", *ours, *theirs)]
    (key, position), (other_key, other_position) = ours, theirs
    is_earlier = b.apply("lt", position, other_position)
    wins_tie = b.apply("and", b.apply("eq", key, other_key), is_earlier)
    first = b.apply("or", b.apply("lt", key, other_key), wins_tie)
    both = list(zip(ours, theirs, strict=True))
    return (
        [b.apply("select", first, x, y) for x, y in both],
        [b.apply("select", first, y, x) for x, y in both],
    )
