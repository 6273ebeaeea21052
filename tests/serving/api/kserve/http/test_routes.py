"""A real daemon on HTTP: stock tritonclient for what works, and raw requests for what does not."""

import gzip
import json
import shlex
import socket
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from npu.hardware.state.node import create_cards
from tests.support.daemons import serve, wait_until
from tests.support.manuals import code_blocks
from tests.support.serving import models
from tests.support.serving.configs import PATIENT_PAIR
from tests.support.serving.models import DTYPES
from tests.support.serving.rig import put_model

LIMIT_BYTES = 2**22
USER = {"Authorization": "Bearer user"}
OPERATOR = {"Authorization": "Bearer operator"}
LOOKUP = "/v2/models/lookup/infer"
JSON_LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A daemon with tokens, model control and a small size limit."""
    folder = tmp_path_factory.mktemp("http")
    create_cards(folder / "cards", 1)
    for name, config in (("lookup", None), ("spare", None), ("patient", PATIENT_PAIR)):
        put_model(folder / "models", name, models.lookup(), config=config)
    for token in ("user", "operator"):
        (folder / token).write_text(token)
    with serve(
        *("--model-repository", folder / "models", "--model-control", "explicit"),
        *("--load-model", "lookup", "--load-model", "patient"),
        *("--token-file", folder / "user", "--control-token-file", folder / "operator"),
        *("--max-request-bytes", str(LIMIT_BYTES)),
        STC_STATE_DIR=str(folder / "cards"),
    ) as running:
        yield running


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(daemon.http_address) as connected:
        yield connected


def inputs(binary=True, **feeds):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in feeds.items()
    ]


def ids(*values, **fields):
    entry = {"name": "ids", "datatype": "INT64", "shape": [len(values)], "data": values}
    return json.dumps({"inputs": [entry], **fields}).encode()


def send(daemon, path, body=None, headers=USER):
    """A connection on which the request has been sent: a POST if it has a body."""
    connection = HTTPConnection(daemon.http_address, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return closing(connection)


def call(daemon, path, body=None, headers=USER):
    with send(daemon, path, body, headers) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def counted(daemon, outcome):
    return daemon.metric("stc_serving_requests_total", outcome=outcome)


def test_probes_answer_in_json_and_need_no_token(guarded):
    assert call(guarded, "/v2/health/live", headers={}) == (200, {"live": True})
    assert call(guarded, "/v2/health/ready", headers={}) == (200, {"ready": True})
    for name, status, ready in [("lookup", 200, True), ("absent", 503, False)]:
        reply = call(guarded, f"/v2/models/{name}/ready", headers={})
        assert reply == (status, {"name": name, "ready": ready})


def test_tritonclient_reads_metadata_and_configuration(client):
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("lookup", "1")
    assert metadata["outputs"] == [{"name": "rows", "datatype": "FP32", "shape": [-1, 4]}]
    config = client.get_model_config("lookup")
    assert config["input"][0]["data_type"] == "TYPE_INT64"
    assert isinstance(config["max_batch_size"], int)


def test_statistics_count_in_numbers_and_keep_their_zeros(client):
    client.infer("lookup", inputs(ids=np.array([1])))
    (statistics,) = client.get_inference_statistics("lookup", "1")["model_stats"]
    assert statistics["inference_stats"]["success"]["count"] >= 1
    assert statistics["inference_stats"]["cache_hit"] == {"count": 0, "ns": 0}
    everything = client.get_inference_statistics()["model_stats"]
    assert {"lookup", "echo"} <= {each["name"] for each in everything}


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype_comes_back_as_it_went(client, binary):
    feeds = {f"in_{datatype}": np.array([0, 100]).astype(x) for datatype, x in DTYPES.items()}
    outputs = [triton.InferRequestedOutput(f"out_{each}", binary) for each in DTYPES]
    result = client.infer("echo", inputs(binary, **feeds), outputs=outputs)
    for name, tensor in feeds.items():
        np.testing.assert_array_equal(result.as_numpy(f"out{name[2:]}"), tensor, strict=True)


def test_json_and_binary_tensors_share_a_request_and_a_response(client):
    a = np.arange(30_000, dtype=np.float32).reshape(-1, 3) % 8
    outputs = [triton.InferRequestedOutput("sum", False), triton.InferRequestedOutput("product")]
    feeds = inputs(False, a=a) + inputs(b=a)
    result = client.infer("arithmetic", feeds, outputs=outputs, request_id='é\r\n"', priority=1)
    assert result.get_response()["id"] == 'é\r\n"'
    assert result.get_response()["model_version"] == "1"
    assert "data" in result.get_output("sum")
    assert "data" not in result.get_output("product")
    np.testing.assert_array_equal(result.as_numpy("sum"), a + a)
    np.testing.assert_array_equal(result.as_numpy("product"), a * a)


def test_nan_and_infinity_travel_in_json(client):
    a = np.array([[np.nan, np.inf, -np.inf]], np.float32)
    outputs = [triton.InferRequestedOutput("sum", binary_data=False)]
    result = client.infer("arithmetic", inputs(False, a=a, b=a), outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("sum"), a)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_tritonclient_compresses_both_ways(client, coding):
    result = client.infer(
        "lookup",
        inputs(ids=np.arange(5)),
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    np.testing.assert_array_equal(result.as_numpy("rows"), models.TABLE)


@pytest.mark.parametrize(("accepted", "used"), [("GZip", "gzip"), ("gzip, deflate", None)])
def test_a_response_is_compressed_only_for_a_caller_who_picks_a_coding(daemon, accepted, used):
    with send(daemon, LOOKUP, ids(1), {"Accept-Encoding": accepted}) as connection:
        assert connection.getresponse().getheader("Content-Encoding") == used


def test_binary_tensors_are_not_compressed_for_the_coding_that_go_names_unasked(daemon):
    body = ids(1, parameters={"binary_data_output": True})
    with send(daemon, LOOKUP, body, {"Accept-Encoding": "gzip"}) as connection:
        assert connection.getresponse().read().endswith(models.TABLE[1].tobytes())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://shop.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example:8000"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example", "Via": "1.1 a"}, 403),
        ({"Host": "rebound.example", "User-Agent": "Mozilla/5.0", "X-Forwarded-For": "::1"}, 403),
        ({"Origin": "http://localhost:9000", "Host": "localhost:9000"}, 200),
        ({"Origin": "https://app.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "https://app.example", "Authorization": "Bearer for-the-proxy"}, 200),
        ({"Host": "npu.example.com", "X-Forwarded-For": "127.0.0.1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
    ],
    ids=str,
)
def test_web_pages_are_kept_out_but_not_proxies_or_probes(daemon, headers, status):
    assert call(daemon, LOOKUP, ids(1), headers)[0] == status
    assert call(daemon, "/v2/health/live", headers=headers)[0] == 200


@pytest.mark.parametrize("binary", [True, False])
def test_classification_gives_the_best_classes_as_text(client, binary):
    output = triton.InferRequestedOutput("rows", binary, class_count=2)
    classes = client.infer("lookup", inputs(ids=np.array([1])), outputs=[output]).as_numpy("rows")
    pairs = [each.split(":") for each in classes.astype(str).flat]
    assert [(float(value), int(index)) for value, index in pairs] == [(7, 3), (6, 2)]


def test_classes_are_compared_in_the_outputs_own_type(client):
    feeds = {f"in_{datatype}": np.zeros(2, x) for datatype, x in DTYPES.items()}
    feeds["in_INT64"] = np.array([2**62, 2**62 + 1])
    output = triton.InferRequestedOutput("out_INT64", class_count=1)
    result = client.infer("echo", inputs(**feeds), outputs=[output])
    assert result.as_numpy("out_INT64").tolist() == [b"%d:1" % (2**62 + 1)]


def test_the_routes_and_parameters_of_the_openapi_file_work(daemon):
    assert call(daemon, "/v2/") == call(daemon, "/v2")
    assert call(daemon, LOOKUP, ids(1, parameters={"tags": ["a"], "trace": {"id": 1}}))[0] == 200


def test_the_manuals_request_gets_the_manuals_answer(daemon):
    (_, command), (_, answer) = code_blocks("serving/http.md", "sh") + code_blocks(
        "serving/http.md", "json"
    )
    _, url, *_, body = shlex.split(command)
    path = url.removeprefix("localhost:8000")
    assert call(daemon, path, body.encode()) == (200, json.loads(answer))


def test_a_body_with_no_json_is_the_only_input(daemon):
    with send(daemon, LOOKUP, np.array([4, 0]).tobytes(), {JSON_LENGTH: "0"}) as connection:
        response = connection.getresponse()
        assert response.read()[int(response.headers[JSON_LENGTH]) :] == bytes(models.TABLE[[4, 0]])


def test_an_operator_loads_and_unloads_a_model(guarded):
    with triton.InferenceServerClient(guarded.http_address) as client:
        with pytest.raises(InferenceServerException, match="403"):
            client.load_model("spare", USER)
        client.load_model("spare", OPERATOR)
        index = client.get_model_repository_index(USER)
        assert {each["name"]: each["state"] for each in index}["spare"] == "READY"
        client.unload_model("spare", OPERATOR)
        assert not client.is_model_ready("spare")
    _, ready = call(guarded, "/v2/repository/index", b'{"ready": true}')
    assert {each["name"] for each in ready} == {"lookup", "patient"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "problem"),
    [
        ("/v3/models", None, {}, 404, 'there is no route "/v3/models"'),
        (LOOKUP, None, {}, 405, "expected the method POST, got GET"),
        ("/v2/models/a%0D%0Ab/infer", ids(1), {}, 404, r'"a\r\nb"'),
        ("/v2/models/lookup/versions/9/infer", ids(1), {}, 404, "9"),
        ("/v2/models/%7Ba%7D/infer", ids(1), {}, 404, 'unknown model "{a}"'),
        (LOOKUP, b"", {}, 400, "missing required field `inputs`"),
        (LOOKUP, b"{", {}, 400, "expected a JSON request"),
        (LOOKUP, b'{"id": "\xff"}', {}, 400, "expected a JSON request"),
        (LOOKUP, ids(1.5), {}, 400, 'input "ids": expected INT64 values, got 1.5'),
        (LOOKUP, ids(1).replace(b"INT64", b"INT32"), {}, 400, "got INT32 [1]"),
        (LOOKUP, ids(1, outputs=[{"name": "other"}]), {}, 400, "other"),
        (LOOKUP, ids(1, parameters={"binary_data_output": 1}), {}, 400, "expected true or false"),
        (LOOKUP, ids(1, parameters={"sequence_id": 1}), {}, 501, "sequence_id"),
        (LOOKUP, b"{}", {JSON_LENGTH: "3"}, 400, 'expected 0 to 2, got "3"'),
        (LOOKUP, b"{}", {JSON_LENGTH: "\xff"}, 400, "expected 0 to 2"),
        (LOOKUP, b"{}", {"Content-Encoding": "gzip"}, 400, "expected a gzip body"),
        (LOOKUP, b"{}", {"Content-Encoding": "br"}, 501, 'expected gzip or deflate, got "br"'),
        ("/v2/models/patient/infer", ids(1, parameters={"timeout": 1000}), {}, 503, "wait"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_json_that_says_what_was_wrong(guarded, path, body, headers, status, problem):
    received, reply = call(guarded, path, body, USER | headers)
    assert received == status
    assert problem in reply["error"]


def test_everything_but_the_probes_needs_a_token(guarded):
    for path in ("", "/models/stats", "/models/lookup", "/models/lookup/config"):
        assert call(guarded, f"/v2{path}", headers={})[0] == 401
    for path in ("index", "models/spare/load", "models/lookup/unload"):
        assert call(guarded, f"/v2/repository/{path}", b"", {})[0] == 401
    before = counted(guarded, "unauthenticated")
    with send(guarded, LOOKUP, ids(1), {"Authorization": "Bearer wrong"}) as connection:
        response = connection.getresponse()
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert counted(guarded, "unauthenticated") == before + 1


@pytest.mark.parametrize(
    ("pack", "headers"),
    [(bytes, {}), (lambda body: iter([body]), {}), (gzip.compress, {"Content-Encoding": "gzip"})],
    ids=["plain", "chunked", "inflated"],
)
def test_the_size_limit_holds_however_the_body_comes(guarded, pack, headers):
    before = counted(guarded, "too_large")
    body = ids(1).replace(b"[1]}", b"[1%b]}" % (b" " * (LIMIT_BYTES - len(ids(1)))))
    assert call(guarded, LOOKUP, pack(body), USER | headers)[0] == 200
    status, reply = call(guarded, LOOKUP, pack(body + b" "), USER | headers)
    assert status == 413
    assert f"expected at most {LIMIT_BYTES} bytes" in reply["error"]
    assert counted(guarded, "too_large") == before + 1


def test_a_caller_who_disconnects_cancels_the_request(guarded):
    with send(guarded, "/v2/models/patient/infer", ids(1)):
        wait_until(lambda: guarded.metric("stc_serving_queued_requests", model="patient") == 1)
    wait_until(lambda: counted(guarded, "cancelled") == 1)
    wait_until(lambda: guarded.metric("stc_serving_queued_requests", model="patient") == 0)


def test_a_slow_reader_gets_its_whole_answer_from_a_daemon_that_stops(tmp_path):
    create_cards(tmp_path / "cards", 1)
    count = 500_000  # The answer is more than the kernel will buffer.
    body = np.zeros(count, np.int64).tobytes()
    (path,) = models.save(tmp_path, models.lookup())
    with (
        serve(path, STC_STATE_DIR=str(tmp_path / "cards")) as daemon,
        send(daemon, LOOKUP, body, {JSON_LENGTH: "0"}) as connection,
    ):
        response = connection.getresponse()
        daemon.process.terminate()
        wait_until(lambda: not listens(connection.host, connection.port))
        assert response.read().endswith(models.TABLE[0].tobytes() * count)
        assert daemon.process.wait(60) == 0


def listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
