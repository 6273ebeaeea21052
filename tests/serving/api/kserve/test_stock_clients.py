"""The unmodified KServe client and grpcurl, against a real daemon."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.commands import installed
from tests.support.manuals import code_blocks
from tests.support.paths import REPOSITORY

pytestmark = pytest.mark.slow

INFERENCE = "inference.GRPCInferenceService"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def printed(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def kserve_python():
    return installed(f"{sys.prefix}-kserve/bin/python", "`make test-all` installs it")


@pytest.fixture(scope="module", params=["grpc", "rest"])
def kserve_saw(request, daemon, kserve_python):
    """What kserve_client.py got from each of its calls."""
    address = {"grpc": daemon.address, "rest": daemon.http_address}[request.param]
    script = REPOSITORY / "tests/support/serving/kserve_client.py"
    return json.loads(printed(run(kserve_python, script, request.param, address)))


def test_kserve_finds_the_server_live_and_ready(kserve_saw):
    assert kserve_saw["live"] is True
    assert kserve_saw["ready"] is True


def test_kserve_tells_a_ready_model_from_an_unknown_one(kserve_saw):
    assert kserve_saw["model ready"] is True
    assert kserve_saw["unknown model ready"] is False


@pytest.mark.parametrize("encoding", ["binary", "typed"])
def test_kserve_gets_its_outputs_and_its_id(kserve_saw, encoding):
    assert kserve_saw[encoding] == {"id": "mine", "sum": [[2, 4, 6]], "product": [[1, 4, 9]]}


def test_kserve_is_told_what_was_expected_and_what_came(kserve_saw):
    assert "expected FP32 [n,3], got FP32 [1,4]" in kserve_saw["refusal"]


@pytest.fixture
def grpcurl(daemon):
    """Runs grpcurl with no .proto file, so all that it knows comes through reflection."""
    program = installed("grpcurl", "put it on PATH; conda-forge has it")

    def call(*words, **message):
        data = ("-d", json.dumps(message)) if message else ()
        return run(program, "-plaintext", *data, daemon.address, *words)

    return call


def look_up(grpcurl, datatype, **contents):
    ids = {"name": "ids", "datatype": datatype, "shape": [1], "contents": contents}
    return grpcurl(f"{INFERENCE}/ModelInfer", model_name="lookup", inputs=[ids])


def test_grpcurl_lists_the_services(grpcurl):
    assert {INFERENCE, "grpc.health.v1.Health"} <= set(printed(grpcurl("list")).split())


def test_grpcurl_describes_every_service_that_is_listed(grpcurl):
    assert "rpc ModelInfer ( .inference.ModelInferRequest )" in printed(grpcurl("describe"))


def test_grpcurl_checks_health(grpcurl):
    assert json.loads(printed(grpcurl("grpc.health.v1.Health/Check"))) == {"status": "SERVING"}


def test_grpcurl_reads_a_models_configuration(grpcurl):
    reply = json.loads(printed(grpcurl(f"{INFERENCE}/ModelConfig", name="lookup")))
    assert [each["name"] for each in reply["config"]["input"]] == ["ids"]


def test_grpcurl_infers(grpcurl):
    reply = json.loads(printed(look_up(grpcurl, "INT64", int64_contents=[1])))
    (rows,) = reply["rawOutputContents"]
    assert np.frombuffer(base64.b64decode(rows), np.float32).tolist() == [4, 5, 6, 7]


def test_grpcurl_is_told_what_was_expected_and_what_came(grpcurl):
    complaint = look_up(grpcurl, "INT32", int_contents=[1]).stderr
    assert "InvalidArgument" in complaint
    assert "expected INT64 [n], got INT32 [1]" in complaint


def test_the_manuals_tritonclient_example_runs(daemon):
    (_, code), _ = code_blocks("serving/clients.md")
    exec(code.replace("127.0.0.1:8001", daemon.address), names := {})
    assert names["result"].as_numpy("logits").shape == (1, 10)


def test_the_manuals_kserve_example_runs(daemon, kserve_python):
    _, (_, code) = code_blocks("serving/clients.md")
    code = code.replace("127.0.0.1:8000", daemon.http_address)
    code = code.replace("127.0.0.1:8001", daemon.address)
    _, over_grpc, over_rest = printed(run(kserve_python, "-c", code)).split("[[")
    assert over_grpc == over_rest
