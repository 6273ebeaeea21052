"""Einsum, as a chain of matrix products from left to right."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.frontend.ops.linear import contract
from npu.compiler.ir.graph import Node
from npu.isa import dims

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")


class _Labelled(NamedTuple):
    """The axes of an ellipsis have numbers for labels, which count from its end."""

    x: Node
    labels: list[str]


@operator("Einsum")
def einsum(b: Context, *operands: Node) -> Node:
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
