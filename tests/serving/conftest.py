import pytest

from npu.hardware.state.node import create_cards
from serving.digits import MODEL_PATH
from tests.support.daemons import serve
from tests.support.serving import models


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """One `stc serve` of the small models and the digits, on a card of its own."""
    folder = tmp_path_factory.mktemp("daemon")
    create_cards(folder / "cards", 1)
    paths = models.save(folder, models.arithmetic(), models.lookup(), models.echo())
    # The client would log the end of its idle connection, amid the output of some other test.
    with serve(
        *paths, MODEL_PATH, "--idle-timeout=0", STC_STATE_DIR=str(folder / "cards")
    ) as running:
        yield running


@pytest.fixture
def anyio_backend():
    return "asyncio"
