import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu.isa import dims

A, B = dims.symbol("a"), dims.symbol("b")
# Each operation on dims, and on plain numbers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (lambda x, y: x // (dims.maximum(y, 0) + 1), lambda x, y: x // (max(y, 0) + 1)),
    (lambda x, _: x // -2, lambda x, _: x // -2),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, operator.lt),
]
trees = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-3, 6),
    lambda tree: st.tuples(st.sampled_from(OPERATIONS), tree, tree),
    max_leaves=8,
)


def build(tree, leaves, side):
    if isinstance(tree, tuple):
        return tree[0][side](build(tree[1], leaves, side), build(tree[2], leaves, side))
    return leaves.get(tree, tree)


@settings(max_examples=500)
@given(trees, st.integers(0, 9), st.integers(0, 9))
def test_simplifying_and_printing_keep_a_formula_s_value(tree, a, b):
    dim, sizes = build(tree, {"a": A, "b": B}, 0), {"a": a, "b": b}
    assert dims.evaluate(dim, sizes) == build(tree, sizes, 1)
    assert dims.parse(repr(dim)) == dim


def test_the_formulas_of_real_models_simplify():
    assert A * B * 384 // (A * B * 12) == 32
    assert (A + 2 - 3) // 2 + 1 == (A - 1) // 2 + 1
    assert dims.minimum(A, 2**63 - 1) == A
    assert dims.less(A, 0) == 0
    assert dims.broadcast(A, 1, dims.minimum(A, 512)) == A


@pytest.mark.parametrize("text", ["__import__('os')", "a.b", "a ** 2", "1.5"])
def test_only_formulas_parse(text):
    with pytest.raises(ValueError, match="is not a length"):
        dims.parse(text)
