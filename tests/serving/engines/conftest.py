import pytest

from tests.support.small_ddr import SMALL_DDR


@pytest.fixture
def node(use_card):
    """A card of its own, with 2 MiB of DDR in each NPC cluster."""
    return use_card(SMALL_DDR)
