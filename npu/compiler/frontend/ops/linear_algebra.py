"""Matrix products, Einsum and the determinant."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npu.compiler.frontend.common.algebra import contract, extreme_position
from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.flow_builder import Iteration
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import DType

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")


@operator("MatMul")
def matmul(b: Context, left: Node, right: Node) -> Node:
    if right.rank == 1:
        product = matmul(b, left, b.reshape(right, (*right.shape, 1)))
        return b.squeeze(product, [product.rank - 1])
    if all(size == 1 for size in right.shape[:-2]):
        product = contract(b, left, b.reshape(right, right.shape[-2:]), 0)
        return b.with_rank(product, right.rank - (left.rank == 1))
    rank = max(left.rank, right.rank)
    operands = [b.with_rank(each, rank) for each in (left, right)]
    batch = tuple(map(dims.broadcast, *(each.shape[:-2] for each in operands)))
    rows, columns = (b.broadcast(each, batch + each.shape[-2:]) for each in operands)
    product = contract(b, rows, columns, len(batch))
    return b.squeeze(product, [rank - 2]) if left.rank == 1 else product


@operator("Gemm")
def gemm(b: Context, left: Node, right: Node, bias: Node | None = None) -> Node:
    def scaled(x: Node, name: str) -> Node:
        factor = b.attribute(name, 1.0)
        if x.dtype.kind != "f" and factor % 1:
            raise ValueError(f"{name} must be whole for integers")
        return x if factor == 1 else b.mul(x, factor)

    left = b.move_axis(left, -1, -2) if b.attribute("transA", 0) else left
    right = b.transpose(right, (1, 0) if b.attribute("transB", 0) else (0, 1))
    product = scaled(contract(b, left, right, 0), "alpha")
    if bias is None or b.attribute("beta") == 0:
        b.ignore("beta")
        return product
    return b.add(product, scaled(bias, "beta"))


class _Labelled(NamedTuple):
    """The axes of an ellipsis have numbers for labels, which count from its end."""

    x: Node
    labels: list[str]


@operator("Einsum")
def einsum(b: Context, *operands: Node) -> Node:
    """A chain of matrix products, from left to right."""
    equation = b.required("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    if not _EQUATION.fullmatch(equation) or left.count(",") + 1 != len(operands):
        raise ValueError(f"{equation!r} is not an equation for {len(operands)} operands")
    terms = [
        _Labelled(x, _labels(text, x.rank - len(text.replace("...", ""))))
        for text, x in zip(left.split(","), operands, strict=True)
    ]
    if any(len(term.labels) != term.x.rank for term in terms):
        raise ValueError(f"{equation!r} does not suit {', '.join(str(x.type) for x in operands)}")
    uses = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x in uses if uses[x] == 1 and x.isalpha()))
    wanted = _labels(right, sum(label.isdigit() for label in uses))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(uses):
        raise ValueError(f"the result of {equation!r} repeats a label, or has a new one")

    result, *others = (_diagonals(b, term) for term in terms)
    while others:
        other, *others = others
        result = _product(b, result, other, {*wanted, *(x for t in others for x in t.labels)})
    return _arranged(b, _summed(b, result, wanted), wanted)


def _labels(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, reversed(range(hidden if ellipsis else 0))), *after]


def _arranged(b: Context, term: _Labelled, labels: Sequence[str]) -> Node:
    return b.transpose(term.x, [term.labels.index(label) for label in labels])


def _diagonals(b: Context, term: _Labelled) -> _Labelled:
    """With one axis for each label."""
    x, labels = term
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            rest = [axis for axis in range(x.rank) if axis not in (first, second)]
            x, size = b.transpose(x, (*rest, first, second)), x.shape[first]
            flat = b.reshape(x, (*x.shape[:-2], size * size))
            diagonal = b.slice(flat, len(rest), 0, size, size + 1)
            return _diagonals(b, _Labelled(diagonal, [*(labels[axis] for axis in rest), label]))
    return term


def _summed(b: Context, term: _Labelled, kept: Collection[str]) -> _Labelled:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    labels = [label for label in term.labels if label in kept]
    return _Labelled(b.squeeze(b.reduce("add", term.x, axes), axes), labels)


def _product(b: Context, left: _Labelled, right: _Labelled, kept: set[str]) -> _Labelled:
    left, right = _summed(b, left, {*kept, *right.labels}), _summed(b, right, {*kept, *left.labels})
    sizes = dict(zip(left.labels, left.x.shape, strict=True))
    for label, size in zip(right.labels, right.x.shape, strict=True):
        sizes[label] = dims.broadcast(sizes.get(label, 1), size)
    shared = [label for label in left.labels if label in right.labels]
    batch, depth = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))

    def matrices(term: _Labelled, *groups: list[str]) -> Node:
        order = [label for group in (batch, *groups) for label in group]
        whole = b.broadcast(_arranged(b, term, order), [sizes[label] for label in order])
        joined = [dims.product(sizes[label] for label in group) for group in groups]
        return b.reshape(whole, [*(sizes[label] for label in batch), *joined])

    first, second = matrices(left, rows, depth), matrices(right, depth, columns)
    product = contract(b, first, second, len(batch)) if depth else b.mul(first, second)
    labels = batch + rows + columns
    return _Labelled(b.reshape(product, [sizes[label] for label in labels]), labels)


@operator("Det")
def determinant(b: Context, x: Node) -> Node:
    """Gaussian elimination with partial pivoting, in a loop over the columns."""
    batch, size = x.shape[:-2], x.shape[-2]
    down, across = x.rank - 2, x.rank - 1
    rows, columns = counting(b, size, DType.INT64, 1), counting(b, size, DType.INT64)

    def picked(matrix: Node, is_wanted: Node, axis: int) -> Node:
        return b.reduce("add", b.apply("select", is_wanted, matrix, 0), [axis])

    def eliminate(number: Node, state: Sequence[Node], _: Sequence[Node]) -> Iteration:
        matrix, product = state
        is_row, is_column = (b.apply("eq", each, number) for each in (rows, columns))
        sizes = b.apply("abs", picked(matrix, is_column, across))
        candidates = b.apply("select", b.apply("lt", rows, number), -1, sizes)
        best = extreme_position(b, candidates, down, "max")
        is_best = b.apply("eq", rows, best)
        pivot_row = picked(matrix, is_best, down)
        # Half of a row swap is enough: rows up to this one are not read again.
        matrix = b.apply("select", is_best, picked(matrix, is_row, down), matrix)
        pivot = picked(pivot_row, is_column, across)
        divisor = b.apply("select", b.apply("eq", pivot, 0), 1, pivot)
        matrix = b.sub(matrix, b.mul(b.div(picked(matrix, is_column, across), divisor), pivot_row))
        signed = b.apply("select", b.apply("eq", best, number), pivot, b.apply("neg", pivot))
        return Iteration([matrix, b.mul(product, signed)])

    square = b.cast(b.reshape(x, (*batch, size, size)), DType.FP64)
    ones = b.broadcast(b.constant(1, DType.FP64), (*batch, 1, 1))
    state, _ = b.loop(b.sizes(size), [square, ones], eliminate)
    return b.cast(b.reshape(state[1], batch), x.dtype)
