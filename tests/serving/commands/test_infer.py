import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest

from npu.errors import NpuError
from serving.api.kserve.grpc.client import Client
from serving.api.kserve.grpc.protocol import METHODS, SERVICE
from tests.support.daemons import only_error, stc
from tests.support.serving.models import TABLE

pytestmark = pytest.mark.slow


@pytest.fixture
def infer(daemon, tmp_path):
    return lambda *arguments: stc("infer", "--server", daemon.address, *arguments, cwd=tmp_path)


def test_outputs_are_shown_and_saved(infer, tmp_path):
    np.save(tmp_path / "ids.npy", [1])
    result = infer("lookup", "-i", "ids.npy", "-o", "rows.npy")
    assert result.stdout == "rows: float32 [1,4] 4 5 6 7\n"
    np.testing.assert_array_equal(np.load(tmp_path / "rows.npy"), TABLE[[1]], strict=True)


def test_an_answer_may_be_larger_than_grpcs_default_of_4_mib(infer, tmp_path):
    twos = np.full((400_000, 3), 2, np.float32)
    np.save(tmp_path / "twos.npy", twos)
    infer("arithmetic", "-i", "a=twos.npy", "-i", "b=twos.npy", "-o", "out.npz")
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_equal(dict(outputs), {"sum": twos + 2, "product": twos * 2})


@pytest.mark.parametrize(
    ("model", "ids", "words"),
    [
        ("absent", [1], 'unknown model "absent"'),
        ("lookup", [9], "range"),
        ("lookup", [1j], 'got "complex128"'),
    ],
)
def test_a_refusal_is_one_message_and_no_file(infer, tmp_path, model, ids, words):
    np.save(tmp_path / "ids.npy", ids)
    assert words in only_error(infer(model, "-i", "ids.npy", "-o", "rows.npy"))
    assert not (tmp_path / "rows.npy").exists()


def test_a_busy_daemon_is_not_called_absent():
    def busy(_, context):
        context.abort(grpc.StatusCode.UNAVAILABLE, "the queue is full")

    live = METHODS["ServerLive"].response(live=True).SerializeToString()
    calls = {"ModelInfer": busy, "ServerLive": lambda *_: live}
    handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in calls.items()}
    service = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with closing(Client(address)) as client, pytest.raises(NpuError, match=r"^the queue is"):
            client.infer("lookup", {})
    finally:
        server.stop(None)


def test_a_url_or_a_name_that_is_not_text_is_explained(daemon):
    with pytest.raises(NpuError, match="HOST:PORT"):
        Client(f"http://{daemon.address}")
    with closing(Client(daemon.address)) as client, pytest.raises(NpuError, match="UTF-8"):
        client.input_types("caf\udce9")


def test_an_absent_daemon_is_reported_with_its_address():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        message = only_error(stc("infer", "lookup", "--server", address))
    assert f"no daemon is available at {address}" in message
