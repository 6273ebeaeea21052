"""`stc serve` as a process: how it starts, refuses to start, and stops."""

import queue
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from npu.hardware.spec import MIB, CardSpec
from npu.runtime.loading.models import open_model
from serving.digits import MODEL_PATH
from tests.support.daemons import FREE_PORTS, only_error, serve, stc, triton_inputs, wait_until
from tests.support.serving import models
from tests.support.serving.rig import put_model

pytestmark = pytest.mark.slow


def refusal(*arguments):
    with TemporaryDirectory() as cache_dir:
        return only_error(stc("serve", *FREE_PORTS, "--cache-dir", cache_dir, *arguments))


@pytest.fixture
def small_card(use_card):
    use_card(CardSpec(ddr_bytes=MIB))


def test_the_daemon_listens_on_loopback_by_default(daemon):
    assert daemon.address.startswith("127.0.0.1:")
    assert daemon.metrics_url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_requests_accepted_before_a_stop_signal_are_answered(tmp_path, capfd, stop):
    count, size = 16, 1024
    row = np.full((1, size), size**-0.5, np.float32)
    answers = queue.Queue()
    with serve(*models.save(tmp_path, models.cube())) as daemon:

        def accepted():
            started = daemon.metric("stc_serving_request_host_seconds_count", stage="queue")
            return started + daemon.metric("stc_serving_queued_requests")

        for _ in range(count):
            daemon.client.async_infer(
                "cube", triton_inputs({"row": row}), lambda **answer: answers.put(answer)
            )
        wait_until(lambda: accepted() == count)
        daemon.process.send_signal(stop)
        for _ in range(count):
            answer = answers.get(timeout=60)
            assert answer["error"] is None
            np.testing.assert_array_equal(answer["result"].as_numpy("result"), row)
        assert daemon.process.wait(timeout=60) == 0
    assert "Traceback" not in capfd.readouterr().err


def test_busy_callers_are_turned_away_with_a_status_that_they_retry(tmp_path):
    def call_until_refused():
        try:
            while True:
                daemon.infer("lookup", {"ids": np.array([1])})
        except InferenceServerException as error:
            return error.status()

    paths = models.save(tmp_path, models.lookup())
    with ThreadPoolExecutor(16) as threads, serve(*paths) as daemon:
        callers = [threads.submit(call_until_refused) for _ in range(16)]
        wait_until(lambda: daemon.metric("stc_serving_requests_total", outcome="ok") > 100)
        daemon.process.terminate()
        assert {caller.result() for caller in callers} == {"StatusCode.UNAVAILABLE"}


@pytest.mark.parametrize("flag", ["--grpc-port", "--metrics-port"])
def test_a_port_in_use_is_one_clear_line(flag):
    # As another gRPC server holds its port by default: open to be shared.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = other.getsockname()[1]
        assert refusal(MODEL_PATH, flag, str(port)) == (
            f"error: cannot listen on 127.0.0.1:{port}: Address already in use; "
            "choose another host or port\n"
        )


@pytest.mark.parametrize(
    "contents", [MODEL_PATH.read_bytes()[:5000], b"GIF89a, a picture"], ids=["truncated", "foreign"]
)
def test_a_broken_file_is_named_and_nothing_is_served(tmp_path, contents):
    (tmp_path / "broken.onnx").write_bytes(contents)
    assert "broken.onnx" in refusal(MODEL_PATH, tmp_path / "broken.onnx")


def test_all_unsupported_operators_are_listed_with_their_nodes_and_their_file(tmp_path):
    odd = models.model("""
        odd (float[2,2] x) => (float[2,2] y) {
            [first] warped = acme.Warp (x)
            [second] y = acme.Weft (warped)
        }""")
    odd.opset_import.add(domain="acme", version=1)
    message = refusal(MODEL_PATH, *models.save(tmp_path, odd))
    for word in ("odd.onnx", "Warp", "first", "Weft", "second"):
        assert word in message


@pytest.mark.usefixtures("small_card")
@pytest.mark.parametrize("batch", ["1", "batch"])
def test_a_model_too_large_for_ddr_is_refused(tmp_path, batch):
    graph = f"large (float[{batch},1024] x) => (float[{batch},1024] y) {{ y = MatMul (x, w) }}"
    large = models.model(graph, w=np.random.default_rng(0).random((1024, 1024), np.float32))
    message = refusal(*models.save(tmp_path, large))
    assert "large.onnx" in message
    assert "DDR" in message


@pytest.mark.usefixtures("small_card")
def test_a_request_too_large_for_ddr_fails_alone(tmp_path):
    with serve(*models.save(tmp_path, models.lookup())) as daemon:
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*DDR"):
            daemon.infer("lookup", {"ids": np.zeros(200_000, np.int64)})
        rows = daemon.infer("lookup", {"ids": np.array([2])})["rows"]
    np.testing.assert_array_equal(rows, models.TABLE[[2]])


def test_an_fp16_overflow_gives_the_right_answer_and_a_line_in_the_log(tmp_path, capfd):
    with serve(*models.save(tmp_path, models.cube()), "--precision", "fp16") as daemon:
        result = daemon.infer("cube", {"row": np.float32([[17, 0]])})["result"]
    assert result.tolist() == [[17**5, 0]]
    assert "overflows FP16" in capfd.readouterr().err


def test_two_models_may_not_share_a_name(tmp_path):
    assert 'both be served as "digits"' in refusal(MODEL_PATH, tmp_path / "digits.stcm")


def test_an_unknown_precision_is_refused():
    assert "fp8" in refusal(MODEL_PATH, "--precision", "fp8")


def test_models_are_compiled_at_the_level_that_is_asked_for(tmp_path):
    paths, cache_dir = models.save(tmp_path, models.lookup()), tmp_path / "cache"
    with serve(*paths, "-O", "1", "--cache-dir", cache_dir) as daemon:
        rows = daemon.infer("lookup", {"ids": np.array([2])})["rows"]
    np.testing.assert_array_equal(rows, models.TABLE[[2]])
    assert [open_model(entry).level for entry in cache_dir.iterdir()] == [1]


def test_only_a_model_that_asks_for_fp16_or_was_compiled_so_gets_it(tmp_path):
    root = tmp_path / "models"
    put_model(root, "default", models.cube())
    config = 'parameters { key: "precision" value { string_value: "fp16" } }'
    put_model(root, "configured", models.cube(), config=config)
    compiled = tmp_path / "compiled.stcm"
    stc("compile", root / "default/1/model.onnx", "-o", compiled, "--precision", "fp16", check=True)
    with serve(compiled, "--model-repository", root) as daemon:
        default, *halves = (
            daemon.infer(name, {"row": np.float32([[9, 0]])})["result"][0, 0]
            for name in ("default", "configured", "compiled")
        )
    assert default == 9**5
    assert halves[0] == halves[1] != default  # FP16 rounds 9**4 on the way.


@pytest.mark.parametrize("host", ["*", "::"])
def test_loading_models_needs_a_token_beyond_loopback(tmp_path, host):
    flags = "--model-repository", tmp_path, "--model-control=explicit", f"--host={host}"
    assert "needs --control-token-file" in refusal(*flags)
