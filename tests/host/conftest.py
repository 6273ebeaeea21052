import threading
from dataclasses import replace

import pytest

from npu import host
from npu.hardware.faults.injection import HealthPolicy, write_policy
from npu.hardware.spec import STCP920
from npu.hardware.state.node import create_cards


@pytest.fixture
def node(use_card):
    """Two cards with 1 MiB in each cluster, which recover from a fault as soon as it is cleared."""
    spec = replace(STCP920, ddr_bytes=1 << 20)
    state_dir = use_card(spec)
    create_cards(state_dir, 2, spec)
    write_policy(state_dir, HealthPolicy(hold_s=0, ecc_threshold=1))
    yield state_dir
    host.set_device(None)


@pytest.fixture
def gate():
    """A stream that launches `gate.wait` stands still until `gate.set()`."""
    event = threading.Event()
    yield event
    event.set()
