"""Callers that stall, trickle, never read or only connect, against real daemons."""

import socket
from concurrent.futures import as_completed
from contextlib import contextmanager
from itertools import islice
from queue import SimpleQueue

import httpx
import numpy as np
import pytest
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from npu.hardware.spec import MIB
from npu.hardware.state.node import create_cards
from tests.support.daemons import STC, scrape, serve, triton_inputs, wait_until
from tests.support.networks import needs_ipv6
from tests.support.serving import models
from tests.support.serving.misbehaving import (
    CUT,
    HTTP2_GREETING,
    Zeros,
    grpc_unread,
    grpc_unread_stream,
    grpc_upload,
    http_unread,
    http_upload,
    idle_connection,
    in_background,
)
from tests.support.serving.peers import Listing, as_peer, serve_peer
from tests.support.serving.rig import put_model

pytestmark = pytest.mark.slow

BUDGET_BYTES = 64 * MIB
BUDGET = f"--max-transfer-bytes={BUDGET_BYTES}"
LARGE_ANSWER = Zeros("wide", "ids", "INT64", (3072,))  # 12 MiB, more than the kernel will buffer.
LARGE_UPLOAD = Zeros("top", "x", "FP32", (3 * MIB,))
STALL_AT_BYTES = 11 * MIB
RETRY = "try again later"


@contextmanager
def daemon_with(folder, *flags, **options):
    create_cards(folder / "cards", 1)
    paths = models.save(folder, models.lookup(), models.wide(), models.top())
    with serve(*paths, *flags, STC_STATE_DIR=str(folder / "cards"), **options) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    flags = BUDGET, f"--max-request-bytes={13 * MIB}", "--read-timeout=0", "--write-timeout=0"
    with daemon_with(tmp_path_factory.mktemp("patient"), *flags) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    flags = "--read-timeout=0.5", "--write-timeout=0.5", "--idle-timeout=1"
    with daemon_with(tmp_path_factory.mktemp("impatient"), *flags) as daemon:
        yield daemon


def held_bytes(daemon):
    return daemon.metric("stc_serving_memory_reserved_bytes", use="transfers")


def logged(capfd):
    """Our own gRPC clients log it when a daemon closes their idle connections."""
    return [line for line in capfd.readouterr().err.splitlines() if "Got goaway" not in line]


def first(count, futures):
    """The results of the callers that end first. A gRPC caller has one for each of its calls."""
    results = [each.result() for each in islice(as_completed(futures, 60), count)]
    return [x for each in results for x in (each if isinstance(each, list) else [each])]


def assert_serves(daemon):
    assert daemon.infer("lookup", {"ids": np.array([1])})["rows"].tolist() == [[4, 5, 6, 7]]
    body = {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1], "data": [1]}]}
    url = f"http://{daemon.http_address}/v2/models/lookup/infer"
    assert httpx.post(url, json=body, trust_env=False, timeout=60).status_code == 200


def test_unread_http_answers_are_held_once_each_and_the_rest_refused(patient):
    with in_background(http_unread(patient.http_address, LARGE_ANSWER) for _ in range(12)) as calls:
        assert first(7, calls) == [503] * 7
        wait_until(lambda: held_bytes(patient) == 5 * 12 * MIB)
        assert_serves(patient)
    wait_until(lambda: not held_bytes(patient))


def test_unread_grpc_answers_are_held_with_their_copies_and_the_rest_refused(patient):
    with in_background(grpc_unread(patient.address, LARGE_ANSWER) for _ in range(8)) as calls:
        assert all(RETRY in each for each in first(6, calls))
        wait_until(lambda: held_bytes(patient) == 2 * 24 * MIB)
        assert_serves(patient)
    wait_until(lambda: not held_bytes(patient))


def test_an_unread_stream_holds_no_more_than_the_budget(patient):
    def refused():
        return patient.metric("stc_serving_requests_total", outcome="memory_full")

    before = refused()
    with in_background([grpc_unread_stream(patient.address, LARGE_ANSWER, requests=20)]):
        wait_until(lambda: refused() > before)
        assert 24 * MIB <= held_bytes(patient) <= BUDGET_BYTES
        assert_serves(patient)
    wait_until(lambda: not held_bytes(patient))


def test_a_stalled_http_upload_holds_only_what_it_has_sent(patient):
    with in_background([http_upload(patient.http_address, LARGE_UPLOAD, 2 * MIB)]):
        wait_until(lambda: held_bytes(patient) == 2 * MIB)
    wait_until(lambda: not held_bytes(patient))


@pytest.mark.parametrize(("upload", "kept"), [(http_upload, 5), (grpc_upload, 2)])
def test_stalled_uploads_past_the_budget_are_refused(patient, upload, kept):
    address = patient.http_address if upload is http_upload else patient.address
    with in_background(upload(address, LARGE_UPLOAD, STALL_AT_BYTES) for _ in range(12)) as calls:
        assert all(each == 503 or RETRY in each for each in first(12 - kept, calls))
        wait_until(lambda: STALL_AT_BYTES <= held_bytes(patient) <= BUDGET_BYTES)
        assert_serves(patient)
    wait_until(lambda: not held_bytes(patient))


@needs_ipv6
def test_a_grpc_upload_is_seen_over_ipv6(tmp_path):
    with (
        daemon_with(tmp_path, "--host=::1") as daemon,
        in_background([grpc_upload(daemon.address, LARGE_UPLOAD, 4 * MIB)]),
    ):
        wait_until(lambda: held_bytes(daemon) > 7 * MIB)


def test_uploads_that_share_a_grpc_connection_do_not_pass_for_one_large_one(patient):
    with in_background([grpc_upload(patient.address, LARGE_UPLOAD, calls=40)]) as calls:
        refused = sum(RETRY in each for each in first(1, calls))
    assert 0 < refused < 40
    wait_until(lambda: not held_bytes(patient))


def test_one_answer_larger_than_the_budget_passes(patient):
    ids = np.zeros(20_000, np.int64)
    assert patient.infer("wide", {"ids": ids})["rows"].nbytes > BUDGET_BYTES
    wait_until(lambda: not held_bytes(patient))
    inputs = [triton_http.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids)]
    with triton_http.InferenceServerClient(patient.http_address) as client:
        assert client.infer("wide", inputs).as_numpy("rows").shape == (20_000, 4096)
    wait_until(lambda: not held_bytes(patient))


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_a_compressed_grpc_message_is_inflated_within_the_limit(patient, coding):
    x = np.arange(2 * MIB, dtype=np.float32) % 7
    assert patient.infer("top", {"x": x}, compression_algorithm=coding)["y"] == 6
    with pytest.raises(InferenceServerException, match="more once inflated"):
        patient.infer("top", {"x": np.zeros(16 * MIB, np.float32)}, compression_algorithm=coding)


@pytest.mark.parametrize("pace", [{"stall_at_bytes": MIB}, {"bytes_per_s": 2000}], ids=str)
def test_an_upload_that_stalls_or_trickles_is_ended(impatient, pace):
    over_http = http_upload(impatient.http_address, LARGE_UPLOAD, **pace)
    with in_background([over_http, grpc_upload(impatient.address, LARGE_UPLOAD, **pace)]) as calls:
        assert calls[0].result(60) in (408, CUT)  # One that is still sending finds it closed.
        assert "--read-timeout" in calls[1].result(60)[0]
    wait_until(lambda: not held_bytes(impatient))


def test_a_stream_that_stalls_within_a_message_is_ended(impatient):
    with in_background([grpc_unread_stream(impatient.address, LARGE_UPLOAD, 1, MIB)]) as calls:
        assert "--read-timeout" in first(1, calls)[0]


def test_unread_answers_and_idle_connections_are_cut_off(impatient):
    callers = [
        http_unread(impatient.http_address, LARGE_ANSWER),
        grpc_unread(impatient.address, LARGE_ANSWER),
        grpc_unread_stream(impatient.address, LARGE_ANSWER, requests=3),
        idle_connection(impatient.http_address),
        idle_connection(impatient.http_address, b"GET /v2 HT"),
        idle_connection(impatient.address),
        idle_connection(impatient.address, HTTP2_GREETING),
    ]
    with in_background(callers) as calls:
        assert set(first(len(calls), calls)) == {CUT}
        wait_until(lambda: not held_bytes(impatient))


def test_a_request_that_waits_to_run_and_a_quiet_stream_are_not_cut_off(tmp_path):
    config = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 1500000 }"
    put_model(tmp_path, "lookup", models.lookup(), config=config)
    flags = "--read-timeout=0.3", "--write-timeout=0.3", "--idle-timeout=0.5"
    with serve("--model-repository", tmp_path, *flags) as daemon:
        answers = SimpleQueue()
        daemon.client.start_stream(lambda result, error: answers.put(error or result))
        assert_serves(daemon)
        daemon.client.async_stream_infer("lookup", triton_inputs({"ids": np.array([1])}))
        assert answers.get(timeout=60).as_numpy("rows").shape == (1, 4)


def test_large_calls_beside_a_quiet_stream_are_not_taken_for_its_upload(impatient):
    answers, x = SimpleQueue(), np.zeros(100_000, np.float32)
    impatient.client.start_stream(lambda result, error: answers.put(error or result))
    for _ in range(1000):
        impatient.infer("top", {"x": x})
    wait_until(lambda: not held_bytes(impatient))
    impatient.client.async_stream_infer("top", triton_inputs({"x": x}))
    assert answers.get(timeout=60).as_numpy("y") == 0
    impatient.client.stop_stream()


def test_pipelined_uploads_are_all_answered(patient):
    request = Zeros("top", "x", "FP32", (100_000,))
    host, port = patient.http_address.split(":")
    with socket.create_connection((host, port), 60) as connection:
        connection.sendall((request.http_start() + bytes(request.size_bytes)) * 50)
        received = b""
        while received.count(b"200 OK") < 50:
            received += (more := connection.recv(4096))
            assert more


def test_idle_connections_leave_room_for_probes_and_new_callers(tmp_path, capfd):
    limited = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "-", STC)
    with daemon_with(tmp_path, program=limited) as daemon:
        probe = daemon.metrics_url.replace("/metrics", "/v2/health/live")
        floods = [(daemon.http_address, b""), (daemon.address, HTTP2_GREETING)]
        floods += [(probe.split("/")[2], b"GET /")]
        with in_background(idle_connection(*each) for each in floods for _ in range(250)) as calls:
            first(750 - 51 - 51 - 16, calls)
            assert scrape(probe) == "ok\n"
            assert_serves(daemon)
    assert not logged(capfd)


def test_a_stalled_upload_gives_way_to_a_new_caller(tmp_path):
    with daemon_with(tmp_path, "--max-connections=2") as daemon:
        uploads = [http_upload(daemon.http_address, LARGE_UPLOAD, MIB) for _ in range(2)]
        with in_background(uploads) as calls:
            wait_until(lambda: held_bytes(daemon) == 2 * MIB)
            assert_serves(daemon)
            assert first(1, calls) == [CUT]


def test_no_caller_holds_up_a_stop(tmp_path, capfd):
    """A daemon that misses its deadline exits with 1."""
    with daemon_with(tmp_path, "--drain-timeout=3") as daemon:
        callers = [
            http_upload(daemon.http_address, LARGE_UPLOAD, MIB),
            grpc_upload(daemon.address, LARGE_UPLOAD, MIB + 1000),
            grpc_unread_stream(daemon.address, LARGE_UPLOAD, requests=0),
            http_unread(daemon.http_address, LARGE_ANSWER),
            grpc_unread(daemon.address, LARGE_ANSWER),
            grpc_unread_stream(daemon.address, LARGE_ANSWER, requests=1),
            idle_connection(daemon.http_address, b"GET /v2 HT"),
        ]
        with in_background(callers) as calls:
            wait_until(lambda: held_bytes(daemon) > (12 + 24 + 24 + 2) * MIB)
            daemon.process.terminate()
            assert daemon.process.wait(60) == 0
            assert calls[0].result(60) == 503
            assert all("shutting down" in each.result(60)[0] for each in calls[1:3])
    assert not logged(capfd)


def test_forwarded_answers_are_held_by_the_daemon_that_forwards(tmp_path):
    listing = Listing(tmp_path / "peers.json")
    with (
        serve_peer(listing, BUDGET) as front,
        serve_peer(listing, *models.save(tmp_path, models.wide())) as back,
    ):
        listing.declare(["wide"], [as_peer(back)])
        with in_background(http_unread(front.http_address, LARGE_ANSWER) for _ in range(8)) as x:
            assert first(3, x) == [503] * 3
        wait_until(lambda: not held_bytes(front))
        with in_background(grpc_unread(front.address, LARGE_ANSWER) for _ in range(4)) as calls:
            assert all(RETRY in each for each in first(3, calls))
            assert held_bytes(front) >= 24 * MIB
        wait_until(lambda: not held_bytes(front) and not held_bytes(back))


def test_only_a_control_token_causes_a_load_on_demand(tmp_path):
    put_model(tmp_path / "models", "lookup", models.lookup())
    (tmp_path / "token").write_text("operator")
    flags = "--model-control=on-demand", "--control-token-file", tmp_path / "token"
    feeds = {"ids": np.array([1])}
    with serve("--model-repository", tmp_path / "models", *flags) as daemon:
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            daemon.infer("lookup", feeds)
        daemon.infer("lookup", feeds, headers={"authorization": "Bearer operator"})
        assert_serves(daemon)
