import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npu.isa.dtypes import DType
from tests.support.programs import tile


@st.composite
def views(draw):
    """A sliced and transposed tile, and the memory under it."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
    box = [range(size)[draw(st.slices(size))] or range(size) for size in shape]
    order = draw(st.permutations(range(len(shape))))
    view = tile("ddr", 0, *shape, dtype=DType.INT32).part(box).transposed(order)
    return view, np.arange(math.prod(shape), dtype=np.int32).view(np.uint8)


@given(views())
def test_the_extent_is_the_lowest_and_highest_byte(case):
    view, memory = case
    positions = view.array(memory)
    assert view.extent == (4 * positions.min(), 4 * positions.max() + 4)


@given(views(), st.data())
def test_a_reshape_is_a_view_exactly_when_numpy_needs_no_copy(case, data):
    view, memory = case
    first = data.draw(st.sampled_from([n for n in range(1, view.size + 1) if view.size % n == 0]))
    shape = (first, 1, view.size // first)
    expected = view.array(memory).reshape(shape)
    reshaped = view.reshaped(shape)
    assert (reshaped is not None) == np.shares_memory(expected, memory)
    if reshaped is not None:
        np.testing.assert_array_equal(reshaped.array(memory), expected)
