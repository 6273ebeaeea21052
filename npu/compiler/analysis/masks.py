"""Finds the keys that a softmax gives no weight whatever the data, as a causal mask does."""

import math
from typing import NamedTuple

import numpy as np

from npu.compiler.ir.folding import evaluate
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Broadcast, Constant, Contract, Reduce, Reshape, fixed
from npu.isa.dtypes import Array

# A score with this added to it is masked: its exponential is zero, beside any that is not.
_MASKED = -1e38
_MAX_ELEMENTS = 1 << 26
# How far back to look: for the constants, and through sums and selections, which can branch.
_MAX_DEPTH, _MAX_TERM_DEPTH = 24, 6


class _Bias(NamedTuple):
    """At most `most` is added to the scores. If it `is_exact`, no other data is."""

    most: Array
    is_exact: bool


class Masks:
    """For a graph whose shapes are fixed. Its layers share a mask, which is evaluated once."""

    def __init__(self) -> None:
        self._values: dict[Node, Array | None] = {}

    def visible_keys(self, softmax: Node) -> tuple[int, ...]:
        """For each query, how many keys precede those that are all masked. Empty if none is."""
        logits = _logits(softmax)
        if logits is None or logits.rank < 2:
            return ()
        *_, queries, keys = fixed(logits.shape)
        with np.errstate(all="ignore"):
            most, is_exact = self._bias(logits, _MAX_TERM_DEPTH)
        # If data masks a row's other keys with a finite number, all keys get the same weight.
        hidden = np.atleast_2d(most <= (_MASKED if is_exact else -np.inf))
        if hidden.shape[-1] != keys:
            return ()
        counts = keys - hidden[..., ::-1].argmin(-1)  # All of them, if all are masked.
        limits = np.broadcast_to(counts.reshape(-1, counts.shape[-1]).max(0), queries)
        return tuple(limits.tolist()) if limits.min() < keys else ()

    def _bias(self, node: Node, depth: int) -> _Bias:
        if (value := self._value(node, _MAX_DEPTH)) is not None:
            return _Bias(value, is_exact=True)
        known = [self._value(each, _MAX_DEPTH) for each in node.inputs]
        if depth and node.function == "add":
            a, b = (self._bias(each, depth - 1) for each in node.inputs)
            is_one_known = any(each is not None for each in known)
            return _Bias(a.most + b.most, a.is_exact and b.is_exact and is_one_known)
        if depth and node.function == "select":
            a, b = (self._bias(each, depth - 1) for each in node.inputs[1:])
            if (condition := known[0]) is not None:
                return _Bias(np.where(condition, a.most, b.most), a.is_exact and b.is_exact)
            may_hold = self._may_hold(node.inputs[0], depth - 1)
            return _Bias(np.where(may_hold, np.maximum(a.most, b.most), b.most), is_exact=False)
        if depth and _keeps_matrices(node):
            most, is_exact = self._bias(node.inputs[0], depth - 1)
            if math.prod(most.shape[:-2]) == 1:
                return _Bias(most.reshape(most.shape[-2:]), is_exact)
        return _Bias(np.zeros((), np.float32), _is_scores(node))

    def _may_hold(self, condition: Node, depth: int) -> Array:
        if (value := self._value(condition, _MAX_DEPTH)) is not None:
            return value
        if depth and condition.function == "and":
            a, b = (self._may_hold(each, depth - 1) for each in condition.inputs)
            return a & b
        if depth and isinstance(condition.op, Broadcast):
            return self._may_hold(condition.inputs[0], depth - 1)
        return np.array(True)

    def _value(self, node: Node, depth: int) -> Array | None:
        """Its elements, if they follow from constants. Broadcast axes may have length one."""
        if node not in self._values:
            self._values[node] = self._evaluated(node, depth) if depth else None
        return self._values[node]

    def _evaluated(self, node: Node, depth: int) -> Array | None:
        if isinstance(node.op, Broadcast):
            return self._value(node.inputs[0], depth - 1)
        if isinstance(node.op, Contract) or math.prod(fixed(node.shape)) > _MAX_ELEMENTS:
            return None
        if isinstance(node.op, Constant):
            return node.op.data.astype(node.dtype.numpy, copy=False)
        operands = []
        for each in node.inputs:
            if (value := self._value(each, depth - 1)) is None:
                return None
            operands.append(value if node.function else np.broadcast_to(value, fixed(each.shape)))
        try:
            result = evaluate(node, operands) if operands else None
        except ValueError:  # An index is out of range, which the run will report.
            return None
        return None if result is None else np.asarray(result)


def _logits(node: Node) -> Node | None:
    """What a softmax takes the maximum of, given its result or the guard against NaN after it."""
    path = (2, 0, 0, 1) if node.function == "select" else (0, 0, 1)
    for operand in path:
        if len(node.inputs) <= operand:
            return None
        node = node.inputs[operand]
    return node.inputs[0] if isinstance(node.op, Reduce) else None


def _keeps_matrices(node: Node) -> bool:
    """Whether it is a view that leaves each element at its place on the last two axes."""
    if isinstance(node.op, Reshape):
        return node.shape[-2:] == node.inputs[0].shape[-2:]
    return isinstance(node.op, Broadcast)


def _is_scores(node: Node) -> bool:
    """Whether it is a matrix product, perhaps reshaped, or scaled by a constant."""
    while isinstance(node.op, Reshape) or (
        node.function in ("mul", "div") and isinstance(node.inputs[1].op, Constant)
    ):
        node = node.inputs[0]
    return isinstance(node.op, Contract)
