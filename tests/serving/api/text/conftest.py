import pytest
from onnx import TensorProto, helper

from npu.hardware.state.node import create_cards
from tests.support.serving import models
from tests.support.serving.peers import Listing, serve_peer
from tests.support.serving.text import openai_client, tokeniser_of, write_tiny

_COMMIT = "1" * 40


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="session")
def tiny(hub_cache):
    """The folder of `hf://owner/tiny`, as if it had been downloaded."""
    (references := hub_cache / "models--owner--tiny/refs").mkdir(parents=True)
    (references / "main").write_text(_COMMIT)
    return write_tiny(references.parent / "snapshots" / _COMMIT)


@pytest.fixture(scope="session")
def tokeniser(tiny):
    return tokeniser_of(tiny)


@pytest.fixture(scope="session")
def serve_tiny(tmp_path_factory, hub_cache, tiny):
    """Starts a daemon that peers may forward to. All share a compile cache."""
    folder = tmp_path_factory.mktemp("text")
    create_cards(folder / "cards", 1)
    environment = {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    environment["STC_STATE_DIR"] = str(folder / "cards")
    common = ("hf://owner/tiny", "--threads=1", "--idle-timeout=0", "--cache-dir", folder / "cache")
    listing = Listing(folder / "peers.json")
    return lambda *arguments: serve_peer(listing, *common, *arguments, **environment)


@pytest.fixture(scope="session")
def back(tmp_path_factory, serve_tiny):
    """Beside `tiny`, it has two models of tensors. That of `same` has a language model's name."""
    tensors = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"])]
        for name in ("text_input", "y")
    ]
    graph = helper.make_graph([helper.make_node("Abs", ["text_input"], ["y"])], "same", *tensors)
    same = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    paths = models.save(tmp_path_factory.mktemp("models"), models.lookup(), same)
    with serve_tiny(*paths, "--write-timeout=2") as daemon:
        yield daemon
        assert daemon.metric("stc_serving_requests_total", outcome="internal_error") == 0


@pytest.fixture(scope="session")
def client(back):
    with openai_client(back) as made:
        yield made
