"""Unmodified tritonclient on ensembles and sequences, in real daemons."""

import http.client
import io
import json
import signal
from contextlib import closing, contextmanager
from itertools import product
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_array_equal
from PIL import Image
from tritonclient.utils import InferenceServerException

from npu.hardware.state.node import create_cards
from tests.support.daemons import serve, triton_inputs, wait_until
from tests.support.serving import models
from tests.support.serving.peers import Listing, as_peer, serve_peer
from tests.support.serving.pipelines import (
    after,
    ensemble_config,
    history,
    history_config,
    put_config,
    put_diamond,
    step,
)
from tests.support.serving.rig import put_model

ALICE, BOB = ({"authorization": f"Bearer {name}"} for name in ("alice", "bob"))


def put_image_ensemble(root):
    """As for DALI: a row of bytes in, and the name of its strongest colour out."""
    encoded, colours = "data_type: TYPE_UINT8 dims: [ -1 ]", "data_type: TYPE_FP32 dims: [ 3 ]"
    put_config(
        root,
        "dali",
        f"""backend: "image" max_batch_size: 256
        input [ {{ name: "DALI_INPUT_0" {encoded} allow_ragged_batch: true }} ]
        output [ {{ name: "DALI_OUTPUT_0" data_type: TYPE_FP32 dims: [ 3, 8, 8 ] }} ]""",
    )
    (root / "dali/1").mkdir()
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (root / "dali/1/preprocessor_config.json").write_text(json.dumps(settings))
    graph = """mean (float[n,3,8,8] x) => (float[n,3] y) {
        y = ReduceMean <axes = [2, 3], keepdims = 0> (x) }"""
    config = f'max_batch_size: 256 output {{ name: "y" {colours} label_filename: "labels" }}'
    put_model(root, "mean", models.model(graph), config=config)
    (root / "mean/labels").write_text("red\ngreen\nblue\n")
    first = step("dali", {"DALI_INPUT_0": "INPUT"}, {"DALI_OUTPUT_0": "pixels"})
    steps = first, step("mean", {"x": "pixels"}, {"y": "OUTPUT"})
    config = ensemble_config(*steps, inputs={"INPUT": encoded}, outputs={"OUTPUT": colours})
    put_config(root, "colour", config)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    put_model(folder / "models", "history", history(), config=history_config())
    put_diamond(folder / "models")
    graph = """total (float[n] x, float[1] before) => (float[1] after) {
        sum = ReduceSum (x) twice = Add (before, before) after = Add (twice, sum) }"""
    config = """output { name: "after" data_type: TYPE_FP32 dims: 1 }
        sequence_batching { max_sequence_idle_microseconds: 3600000000
          state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1 } }"""
    put_model(folder / "models", "total", models.model(graph), config=config)
    put_image_ensemble(folder / "models")
    (folder / "tokens").write_text("alice\nbob\n")
    return "--model-repository", folder / "models", "--token-file", folder / "tokens"


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    return Listing(tmp_path_factory.mktemp("peers") / "peers.json")


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    create_cards(state_dir := tmp_path_factory.mktemp("cards"), 1)
    return {"STC_STATE_DIR": str(state_dir)}


@pytest.fixture(scope="module")
def back(arguments, listing, cards):
    with serve_peer(listing, *arguments, **cards) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def front(listing, arguments, cards):
    with serve_peer(listing, *arguments[2:], **cards) as daemon:
        yield daemon


@pytest.fixture(params=["direct", "forwarded"])
def server(request, back, front, listing):
    listing.declare(["history", "total", "diamond"], [as_peer(back)])
    return back if request.param == "direct" else front


@contextmanager
def connection_to(transport, daemon):
    """Gives a function that sends a request of a sequence."""

    def send(name, value, headers=ALICE, start=False, end=False):
        tensor = module.InferInput("id", [1, 1], "INT64").set_data_from_numpy(np.int64([[value]]))
        options = {"sequence_id": name, "sequence_start": start, "sequence_end": end}
        return client.infer("history", [tensor], headers={**headers}, **options).as_numpy("y")

    module = getattr(tritonclient, transport)
    unshared = {"url": daemon.address, "channel_args": [("grpc.use_local_subchannel_pool", 1)]}
    settings = unshared if transport == "grpc" else {"url": daemon.http_address}
    with closing(module.InferenceServerClient(**settings)) as client:
        yield send


def send(transport, daemon, *arguments, **flags):
    with connection_to(transport, daemon) as send_on_it:
        return send_on_it(*arguments, **flags)


@pytest.mark.parametrize("name", [2**62, "call é"])
def test_a_sequence_may_change_transports_but_not_tokens(server, name):
    send("http", server, name, 1, start=True)
    for transport in ("grpc", "http"):
        with pytest.raises(InferenceServerException, match="is not active"):
            send(transport, server, name, 2, BOB)
    assert_array_equal(send("grpc", server, name, 9, BOB, start=True, end=True), after([9]))
    with pytest.raises(InferenceServerException, match="index 99"):
        send("http", server, name, 99, start=True)
    assert_array_equal(send("grpc", server, name, 3), after([1, 3]))
    assert_array_equal(send("http", server, name, 4, end=True), after([1, 3, 4]))


def test_behind_a_load_balancer_a_new_connection_never_finds_old_state(arguments, listing, cards):
    flag = "--sequences-per-connection"
    with (
        serve_peer(listing, *arguments, flag, **cards) as holder,
        serve_peer(listing, *arguments[2:], flag, **cards) as forwarder,
    ):
        listing.declare(["history"], [as_peer(holder)])
        for transport, daemon in product(("grpc", "http"), (holder, forwarder)):
            with connection_to(transport, daemon) as first:
                first(7, 1, start=True)
                with pytest.raises(InferenceServerException, match="stays with one connection"):
                    send(transport, daemon, 7, 9)
                assert_array_equal(first(7, 2, end=True), after([1, 2]))


def test_on_a_stream_a_short_request_never_overtakes_a_long_one_of_its_sequence(server):
    """Long ones are decoded on a thread."""
    sizes, results, totals, expected = [600_000, 1, 2, 700_000, 3], SimpleQueue(), [0, 0], []
    with tritonclient.grpc.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: results.put(error or result), headers=ALICE)
        for n, size in enumerate(sizes):
            for lane in (0, 1):
                totals[lane] = 2 * totals[lane] + size + lane
                expected.append(totals[lane])
                inputs = triton_inputs({"x": np.ones(size + lane, np.float32)})
                flags = {"sequence_start": n == 0, "sequence_end": n == len(sizes) - 1}
                client.async_stream_infer("total", inputs, sequence_id=lane + 1, **flags)
        assert [results.get(timeout=60).as_numpy("after").item() for _ in expected] == expected


def test_an_ensemble_and_a_stateful_model_describe_themselves_as_in_triton(server):
    client, x = server.client, np.float32([[1, 2]])
    assert_array_equal(server.infer("diamond", {"x": x}, headers=ALICE)["y"], 5 * x + 1)
    assert client.get_model_metadata("diamond", headers=ALICE).platform == "ensemble"
    steps = client.get_model_config("diamond", headers=ALICE).config.ensemble_scheduling.step
    assert (steps[0].model_version, steps[0].input_map) == (-1, {"a": "left", "b": "right"})
    config = client.get_model_config("history", headers=ALICE).config
    assert config.sequence_batching.state[0].output_name == "after"


@pytest.mark.parametrize("module", [tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def test_an_ensemble_goes_from_an_images_bytes_to_labels(back, module):
    def classify(data):
        row = np.frombuffer(data, np.uint8)[None]
        image = module.InferInput("INPUT", row.shape, "UINT8").set_data_from_numpy(row)
        outputs = [module.InferRequestedOutput("OUTPUT", class_count=3)]
        result = client.infer("colour", [image], outputs=outputs, headers={**ALICE})
        return [each.rpartition(b":")[2] for each in result.as_numpy("OUTPUT")[0]]

    Image.new("RGB", (31, 20), (120, 10, 240)).save(jpeg := io.BytesIO(), "JPEG")
    address = back.address if module is tritonclient.grpc else back.http_address
    with closing(module.InferenceServerClient(address)) as client:
        assert classify(jpeg.getvalue()) == [b"blue", b"red", b"green"]
        with pytest.raises(InferenceServerException, match=r'(400|ARGUMENT)\] step "dali": input'):
            classify(jpeg.getvalue()[:50])


def test_a_forwarded_sequence_stays_with_its_peer_and_is_lost_with_it(
    arguments, listing, cards, back, front
):
    with serve_peer(listing, *arguments, **cards) as doomed:
        listing.declare(["history"], [as_peer(doomed)])
        for transport in ("grpc", "http"):
            send(transport, front, transport, 1, start=True)
            send(transport, back, transport, 9, start=True)  # It must never be taken for that one.
        listing.declare(["history"], [as_peer(back)])
        for transport in ("grpc", "http"):
            assert_array_equal(send(transport, front, transport, 2), after([1, 2]))
    for transport in ("grpc", "http"):
        for cause in ("the daemon that ran it was lost", "it was never started here"):
            with pytest.raises(InferenceServerException, match=cause):
                send(transport, front, transport, 3)
        assert_array_equal(send(transport, front, transport, 4, start=True, end=True), after([4]))


def test_a_stopping_daemon_keeps_a_sequences_connection_until_its_end(arguments, cards):
    def post(value, **flags):
        tensor = {"name": "id", "datatype": "INT64", "shape": [1, 1], "data": [value]}
        body = json.dumps({"inputs": [tensor], "parameters": {"sequence_id": 1, **flags}})
        connection.request("POST", "/v2/models/history/infer", body, ALICE)
        response = connection.getresponse()
        return json.load(response).get("outputs", [{}])[0].get("data"), response.will_close

    with (
        serve(*arguments, "--max-connection-age=3600", "--drain-timeout=60", **cards) as daemon,
        closing(http.client.HTTPConnection(daemon.http_address)) as connection,
    ):
        post(1, sequence_start=True)
        daemon.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not daemon.client.is_server_ready())
        assert post(99) == (None, False)
        assert post(2) == (after([1, 2])[0].tolist(), False)
        assert post(3, sequence_end=True) == (after([1, 2, 3])[0].tolist(), True)
        assert daemon.process.wait(50) == 0


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_a_stopping_daemon_forwards_a_sequence_to_its_end(
    arguments, listing, cards, back, transport
):
    with serve_peer(listing, *arguments[2:], "--drain-timeout=60", **cards) as stopping:
        listing.declare(["history"], [as_peer(back)])
        send(transport, stopping, "draining", 1, start=True)
        stopping.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not stopping.client.is_server_ready())
        assert_array_equal(send(transport, stopping, "draining", 2), after([1, 2]))
        assert_array_equal(send(transport, stopping, "draining", 3, end=True), after([1, 2, 3]))
        assert stopping.process.wait(50) == 0
