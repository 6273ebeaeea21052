import os
import signal
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

from npu.hardware.state.node import create_cards
from npu.isa.verification import verifier
from tests.support.poison import poisoned_runs

# The same examples on every run and machine, however slow it is.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

collect_ignore = ["e2e"]  # Those need a Kubernetes cluster, and run only when they are named.


def pytest_configure(config):
    """Set up what the workers, and the processes that tests start, inherit."""
    if hasattr(config, "workerinput"):
        return
    # A shell's background job ignores Ctrl-C, which some tests press.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # One cache of machine code, which is not the user's.
    folder = TemporaryDirectory(prefix="stream-npu-kernels-")
    config.add_cleanup(folder.cleanup)
    os.environ["STC_KERNEL_CACHE"] = folder.name


def pytest_collection_modifyitems(config, items):
    """Large tests run only where -m names them, so `-m "not model"` does not turn them on."""
    if "large" not in config.option.markexpr:
        large = {item: None for item in items if item.get_closest_marker("large")}
        config.hook.pytest_deselected(items=list(large))
        items[:] = [item for item in items if item not in large]


@pytest.fixture(scope="session", autouse=True)
def _one_card(tmp_path_factory):
    """Keep the tests off the user's own card."""
    state_dir = tmp_path_factory.mktemp("cards")
    create_cards(state_dir, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STC_STATE_DIR", str(state_dir))
        patch.delenv("STC_SET_DEVICES", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _poisoned_runs():
    with poisoned_runs() as poison:
        yield poison


@pytest.fixture(autouse=True)
def poison(_poisoned_runs):
    """A test gets the same poison whichever tests ran before it."""
    _poisoned_runs.reset()
    return _poisoned_runs


@pytest.fixture
def preloaded(poison, monkeypatch):
    """For fragments of programs, whose operands the test itself puts in LLB, L1 or IM."""
    poison.spares_on_chip = True
    monkeypatch.setattr(verifier, "find_uninitialised_use", lambda program: None)


@pytest.fixture
def scheduled(monkeypatch):
    """Sessions make a scheduled program for each set of shapes, even where lengths are free."""
    monkeypatch.setattr("npu.runtime.programs.cache._looped", lambda *_: None)


@pytest.fixture(params=["looped", "scheduled"])
def either_program(request):
    if request.param == "scheduled":
        request.getfixturevalue("scheduled")


@pytest.fixture
def use_card(tmp_path_factory, monkeypatch):
    """`use_card(spec)` makes a new card the only visible one, and gives its state folder."""

    def use(spec):
        state_dir = tmp_path_factory.mktemp("cards")
        create_cards(state_dir, 1, spec)
        monkeypatch.setenv("STC_STATE_DIR", str(state_dir))
        return state_dir

    return use
