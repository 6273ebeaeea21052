"""A daemon that lacks a model, as its callers see it: no different from one that has it."""

import gzip
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.spec import STCP920
from serving.peers.links import Peer
from tests.support.daemons import triton_inputs, wait_until
from tests.support.serving import models
from tests.support.serving.configs import PATIENT_PAIR
from tests.support.serving.peers import Listing, as_peer, serve_peer
from tests.support.serving.rig import put_model

FORWARDED, REQUESTS = "stc_serving_forwarded_requests_total", "stc_serving_requests_total"
UNAVAILABLE = r"^\[(StatusCode.UNAVAILABLE|503)\]"

both_transports = pytest.mark.parametrize("transport", ["grpc", "http"])


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    return Listing(tmp_path_factory.mktemp("peers") / "peers.json")


@pytest.fixture(scope="module")
def back(tmp_path_factory, listing):
    """`patient` keeps a request in its queue for an hour, unless a second joins it."""
    root = tmp_path_factory.mktemp("repository")
    put_model(root, "lookup", models.lookup())
    put_model(root, "returning", models.lookup())
    put_model(root, "patient", models.lookup(), config=PATIENT_PAIR)
    with serve_peer(listing, "--model-repository", root) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def front(listing):
    with serve_peer(listing, "--max-queue-requests=4", "--max-queue-bytes=100000") as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def _declared(listing, back):
    listing.declare(["lookup", "patient"], [as_peer(back)])


def connect(transport, daemon):
    address = daemon.address if transport == "grpc" else daemon.http_address
    return closing(getattr(tritonclient, transport).InferenceServerClient(address))


def look_up(transport, daemon, ids=(3,), model="lookup", **options):
    tensor = getattr(tritonclient, transport).InferInput("ids", [len(ids)], "INT64")
    with connect(transport, daemon) as client:
        result = client.infer(model, [tensor.set_data_from_numpy(np.int64(ids))], **options)
    np.testing.assert_array_equal(result.as_numpy("rows"), models.TABLE[list(ids)])
    return result.get_response()


def queued(daemon):
    return daemon.metric("stc_serving_queued_requests", model="patient")


@both_transports
def test_the_answer_is_the_peers_and_only_the_peer_counts_the_request(transport, front, back):
    def counts():
        return np.array([x.metric(name) for x in (front, back) for name in (FORWARDED, REQUESTS)])

    before, ids = counts(), [1, 4] * 100_000
    answer = look_up(transport, front, ids, request_id="é", priority=1)
    assert (counts() - before).tolist() == [1, 0, 0, 1]
    assert answer == look_up(transport, back, ids, request_id="é", priority=1)


@both_transports
@pytest.mark.parametrize(
    "options",
    [
        {"ids": [99]},
        {"model_version": "7"},
        {"sequence_id": 1, "sequence_start": True},
        {"model": "patient", "timeout": 9},
    ],
)
def test_an_error_is_the_peers(transport, front, back, options):
    errors = []
    for daemon in (front, back):
        with pytest.raises(InferenceServerException) as caught:
            look_up(transport, daemon, **options)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@both_transports
def test_the_calls_about_a_model_are_forwarded_too(transport, front, back):
    with connect(transport, front) as far, connect(transport, back) as near:
        for call in ("get_model_metadata", "get_model_config", "get_inference_statistics"):
            assert getattr(far, call)("lookup") == getattr(near, call)("lookup")
        assert far.is_model_ready("lookup")
        assert not far.is_model_ready("lookup", "7")


def test_http_keeps_its_codings_and_its_answer_to_an_odd_header(front, back):
    def post(daemon, body, headers):
        with closing(http.client.HTTPConnection(daemon.http_address)) as connection:
            connection.request("POST", "/v2/models/lookup/versions/1/infer", body, headers)
            reply = connection.getresponse()
            return reply.status, {**reply.headers, "Date": ""}, reply.read()

    tensor = {"name": "ids", "datatype": "INT64", "shape": [1], "data": [1]}
    text = json.dumps({"inputs": [tensor]}).encode()
    for body, headers, status in (
        (text, {"Authorization": b"\xff\xfe"}, 200),
        (gzip.compress(text), {"Content-Encoding": "gzip", "Accept-Encoding": "deflate"}, 200),
        (np.int64([2]).tobytes(), {"Inference-Header-Content-Length": "0"}, 200),
        (b"", {}, 400),
    ):
        reply = post(front, body, headers)
        assert reply == post(back, body, headers)
        assert reply[0] == status


def test_a_stream_is_forwarded_request_by_request(front, back):
    def answers(daemon):
        results = SimpleQueue()
        with connect("grpc", daemon) as client:
            client.start_stream(
                lambda result, error: results.put(str(error or result.get_response()))
            )
            for index in (1, 99, 2):
                inputs = triton_inputs({"ids": np.array([index])})
                client.async_stream_infer("lookup", inputs, request_id=str(index))
            return [results.get(timeout=60) for _ in range(3)]

    forwarded = answers(front)
    assert forwarded == answers(back)
    assert ["triton_final_response" in each for each in forwarded] == [True, False, True]


def test_a_caller_who_leaves_takes_its_request_out_of_the_peers_queue(front, back):
    inputs = triton_inputs({"ids": np.array([1])})
    call = front.client.async_infer("patient", inputs, lambda result, error: None)
    wait_until(lambda: queued(back))
    call.cancel()
    wait_until(lambda: not queued(back))

    with closing(http.client.HTTPConnection(front.http_address)) as connection:
        bare = {"Inference-Header-Content-Length": "0"}
        connection.request("POST", "/v2/models/patient/infer", bytes(8), bare)
        wait_until(lambda: queued(back))
    wait_until(lambda: not queued(back))

    wait_until(lambda: front.metric(FORWARDED, outcome="cancelled") == 2)

    def expires_at_the_peer():
        """On a busy host, a deadline can pass before its request is forwarded."""
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            front.client.infer("patient", inputs, client_timeout=0.2)
        wait_until(lambda: not queued(back))
        return front.metric(FORWARDED, outcome="cancelled") > 2

    wait_until(expires_at_the_peer)


@both_transports
def test_a_declared_model_is_unavailable_where_another_is_unknown(transport, front, back, listing):
    # Each is told that both have it, so without the mark the request would go round for ever.
    listing.declare(["lost"], [as_peer(front), as_peer(back)])
    before = back.metric(FORWARDED) + back.metric(REQUESTS)
    with pytest.raises(InferenceServerException, match=UNAVAILABLE + ".*not ready on any daemon"):
        look_up(transport, front, model="lost")
    assert back.metric(FORWARDED) + back.metric(REQUESTS) == before
    with connect(transport, front) as client:
        assert not client.is_model_ready("lost")
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND|404"):
        look_up(transport, front, model="lookup")


def test_a_held_request_keeps_its_callers_deadline_and_a_probe_is_not_held(front, back, listing):
    listing.declare(["returning"], [])
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(look_up, x, front, model="returning") for x in ("grpc", "http")]
        assert not front.client.is_model_ready("returning")
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            look_up("grpc", front, model="returning", client_timeout=0.3)
        listing.declare(["returning"], [as_peer(back)])
        for each in held:
            each.result()


@contextmanager
def silent_peer():
    """Once its backlog is full, the kernel ignores every attempt to connect, as a lost pod does."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)):
            yield Peer(host, port, port)


@both_transports
def test_stale_peers_are_given_up_for_fresh_ones(transport, front, back, listing):
    with silent_peer() as silent:
        listing.declare(["lookup"], [silent, as_peer(front)], refreshed=[as_peer(back)])
        look_up(transport, front)


def test_forwarded_bytes_are_bounded(front, back):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(look_up, "grpc", front, model="patient")
        wait_until(lambda: queued(back))
        for transport in ("grpc", "http"):
            with pytest.raises(InferenceServerException, match=UNAVAILABLE + ".*too many"):
                look_up(transport, front, [1] * 20_000)
        look_up("grpc", front, model="patient")
        waiting.result()


def test_a_daemon_with_a_dead_card_forwards_and_finishes_that_before_it_stops(
    tmp_path, use_card, back, listing
):
    node = use_card(STCP920)
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        daemon = stack.enter_context(serve_peer(listing, *models.save(tmp_path, models.lookup())))
        look_up("grpc", daemon)
        assert daemon.metric(FORWARDED) == 0
        inject(node, Kind.LOST, 0, time.time_ns())
        look_up("grpc", daemon)
        assert daemon.metric(FORWARDED, model="lookup", outcome="ok") == 1

        def refuses():
            try:
                look_up("grpc", daemon)
            except InferenceServerException as error:
                return "shutting down" in str(error)

        waiting = pool.submit(look_up, "grpc", daemon, model="patient")
        wait_until(lambda: queued(back))
        daemon.process.terminate()
        wait_until(refuses)
        look_up("grpc", back, model="patient")
        waiting.result()
        assert daemon.process.wait(timeout=60) == 0
