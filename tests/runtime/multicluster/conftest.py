import pytest

from npu.hardware.faults.injection import HealthPolicy, write_policy
from tests.support.small_ddr import SMALL_DDR


@pytest.fixture
def node(use_card):
    state_dir = use_card(SMALL_DDR)
    write_policy(state_dir, HealthPolicy(hold_s=0))
    return state_dir
