import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceplugin.config import Placement
from deviceplugin.inventory.placement import prefer

# Three cards, a to c, of four devices each.
CARDS = {f"{name}{index}": card for card, name in enumerate("abc") for index in range(4)}
UNEVEN = "a0 a1 a2 a3 b0 b1 c0"


@pytest.mark.parametrize(
    ("placement", "required", "size", "expected"),
    [
        pytest.param("pack", "", 1, "c0", id="pack fills the fullest card"),
        pytest.param("pack", "", 2, "b0 b1", id="pack keeps a request on one card"),
        pytest.param("pack", "", 5, "a0 a1 a2 a3 c0", id="pack splits over the fewest cards"),
        pytest.param("pack", "a3", 2, "a3 a0", id="pack joins the required devices"),
        pytest.param("spread", "", 1, "a0", id="spread takes the emptiest card"),
        pytest.param("spread", "", 4, "a0 b0 c0 a1", id="spread uses every card before any twice"),
        pytest.param("spread", "a3", 2, "a3 b0", id="spread avoids the required devices"),
    ],
)
def test_each_placement_prefers_its_own_devices(placement, required, size, expected):
    chosen = prefer(Placement(placement), CARDS, UNEVEN.split(), required.split(), size)
    assert chosen == expected.split()


@given(
    st.sampled_from(Placement),
    st.lists(st.sampled_from([*CARDS, "unknown"]), unique=True),
    st.data(),
)
def test_a_preference_is_exactly_the_size_asked_and_has_all_that_is_required(
    placement, available, data
):
    size = data.draw(st.integers(0, len(available)))
    required = available[: data.draw(st.integers(0, size))]
    chosen = prefer(placement, CARDS, available, required, size)
    assert len(set(chosen)) == len(chosen) == size
    assert set(required) <= set(chosen) <= set(available)
    assert chosen == prefer(placement, CARDS, available[::-1], required, size)
