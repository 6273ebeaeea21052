import os
import tempfile
from pathlib import Path

import pytest

from tests.support.cards import make_cards


@pytest.fixture
def environ(tmp_path):
    """The environment of one small card, whose state folder is `tmp_path`."""
    return make_cards(tmp_path)


@pytest.fixture
def public_tmp():
    """A folder like /tmp, for tests that act as several users."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o1777)
        yield Path(folder)
