import pytest

from npu.hardware.state.node import create_cards
from tests.support.small_ddr import SMALL_DDR


@pytest.fixture
def node(tmp_path_factory, monkeypatch):
    """A card of its own, with 2 MiB of DDR in each NPC cluster."""
    state_dir = tmp_path_factory.mktemp("cards")
    create_cards(state_dir, 1, SMALL_DDR)
    monkeypatch.setenv("STC_STATE_DIR", str(state_dir))
    return state_dir
