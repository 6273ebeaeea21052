"""Tokens, TLS and mutual TLS: the rules, and then real daemons on both transports."""

import ssl
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPException
from queue import SimpleQueue

import gevent.ssl
import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.utils import InferenceServerException

from npu.errors import NpuError
from npu.hardware.state.node import create_cards
from serving.errors import ForbiddenError, UnauthenticatedError
from serving.security.credentials import Credentials
from tests.support.daemons import only_error, serve, stc
from tests.support.serving import models
from tests.support.serving.rig import put_model

UNAUTHENTICATED = r"^\[(StatusCode.UNAUTHENTICATED|401)\]"
FORBIDDEN = r"^\[(StatusCode.PERMISSION_DENIED|403)\]"

both_transports = pytest.mark.parametrize("transport", ["grpc", "http"])


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """Token files, an authority, a server and a client that it signed, and a stranger."""
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "tokens").write_text("user-1\r\n\n  user-2\n")
    (folder / "control").write_text("admin")
    (folder / "blank").write_text("\n")
    (folder / "spaced").write_text("fine\nBearer secret\n")

    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)

    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, options in {
        "ca": "-addext keyUsage=keyCertSign",
        "server": f"{signed} -addext subjectAltName=IP:127.0.0.1",
        "client": signed,
        "stranger": "",
    }.items():
        openssl(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        )
    openssl("pkey -in server.key -aes128 -passout pass:secret -out locked.key")
    return folder


def load(secrets, **names):
    return Credentials(**{option: secrets / name for option, name in names.items()})


@pytest.mark.parametrize(
    ("files", "header", "inference", "control"),
    [
        ("", None, None, None),
        ("tokens", "Bearer user-1", None, ForbiddenError),
        ("control", None, None, UnauthenticatedError),
        ("control", "Bearer admin", None, None),
        ("tokens control", "Bearer admin", None, None),
        ("tokens control", "bearer  user-2", None, ForbiddenError),
        *(
            ("tokens control", header, UnauthenticatedError, UnauthenticatedError)
            for header in (None, "Bearer ", "Bearer user", "Basic user-1", "Bearer é\udcff")
        ),
    ],
)
def test_what_a_token_allows(secrets, files, header, inference, control):
    options = {"tokens": "token_file", "control": "control_token_file"}
    security = load(secrets, **{options[name]: name for name in files.split()})

    def refusal(**kind):
        try:
            security.check(header, **kind)
        except NpuError as error:
            return type(error)
        return None

    assert (refusal(), refusal(control=True)) == (inference, control)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"token_file": "absent"}, "cannot read .*absent: No such file"),
        ({"token_file": "blank"}, "expected a token on each line, got none"),
        ({"token_file": "spaced"}, "line 2: expected a token of ASCII without spaces$"),
        ({"token_file": "control", "control_token_file": "control"}, "share a token"),
        ({"tls_cert": "server.pem"}, "needs both --tls-cert and --tls-key"),
        ({"tls_client_ca": "ca.pem"}, "needs both --tls-cert and --tls-key"),
        ({"tls_cert": "server.pem", "tls_key": "client.key"}, "a PEM certificate and its key"),
        ({"tls_cert": "server.pem", "tls_key": "locked.key"}, "without a password"),
        (
            {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "blank"},
            "blank: expected PEM certificates",
        ),
    ],
)
def test_a_mistake_in_the_files_is_explained(secrets, names, message):
    with pytest.raises(NpuError, match=message):
        load(secrets, **names)


@contextmanager
def serve_with_tls(folder, secrets, *arguments):
    create_cards(folder / "cards", 1)
    for model in (models.lookup(), models.arithmetic()):
        put_model(folder / "repository", model.graph.name, model)
    with serve(
        *("--model-repository", folder / "repository", *arguments),
        *("--tls-cert", secrets / "server.pem", "--tls-key", secrets / "server.key"),
        STC_STATE_DIR=str(folder / "cards"),
    ) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, secrets):
    """TLS, both kinds of token, model control and a small size limit."""
    with serve_with_tls(
        tmp_path_factory.mktemp("guarded"),
        secrets,
        *("--token-file", secrets / "tokens", "--control-token-file", secrets / "control"),
        *("--model-control", "explicit", "--load-model", "lookup", "--max-request-bytes", "4096"),
    ) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def mutual(tmp_path_factory, secrets):
    folder = tmp_path_factory.mktemp("mutual")
    with serve_with_tls(folder, secrets, "--tls-client-ca", secrets / "ca.pem") as daemon:
        yield daemon


def connect(transport, daemon, secrets, identity=None):
    """Stock tritonclient over TLS, with the certificate of `identity` if there is one."""
    ca = secrets / "ca.pem"
    cert, key = (identity and secrets / f"{identity}.{kind}" for kind in ("pem", "key"))
    if transport == "grpc":
        client = tritonclient.grpc.InferenceServerClient(
            daemon.address, ssl=True, root_certificates=ca, private_key=key, certificate_chain=cert
        )
        return closing(client)

    def context(**_):
        made = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        made.load_verify_locations(ca)
        if identity:
            made.load_cert_chain(cert, key)
        return made

    return closing(
        tritonclient.http.InferenceServerClient(
            daemon.http_address, ssl=True, ssl_context_factory=context
        )
    )


@pytest.fixture
def client(transport, guarded, secrets):
    with connect(transport, guarded, secrets) as connected:
        yield connected


def bearer(token):
    """New each time, since tritonclient.http adds its own headers to the dictionary."""
    return {"authorization": f"Bearer {token}"}


def look_up(transport, client, headers=None, count=1):
    ids = getattr(tritonclient, transport).InferInput("ids", [count], "INT64")
    ids.set_data_from_numpy(np.full(count, 3))
    rows = client.infer("lookup", [ids], headers=headers).as_numpy("rows")
    np.testing.assert_array_equal(rows, models.TABLE[[3] * count])


@both_transports
def test_inference_needs_a_token_and_each_refusal_is_counted(transport, client, guarded):
    before = guarded.metric("stc_serving_requests_total", outcome="unauthenticated")
    for headers in (None, bearer("guess")):
        with pytest.raises(InferenceServerException, match=UNAUTHENTICATED):
            look_up(transport, client, headers)
    assert guarded.metric("stc_serving_requests_total", outcome="unauthenticated") == before + 2
    look_up(transport, client, bearer("user-2"))


@both_transports
def test_only_probes_need_no_token(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("lookup")
    for call, *arguments in (
        (client.get_server_metadata,),
        (client.get_model_repository_index,),
        (client.get_inference_statistics,),
        (client.get_model_metadata, "lookup"),
        (client.get_model_config, "lookup"),
    ):
        with pytest.raises(InferenceServerException, match=UNAUTHENTICATED):
            call(*arguments)
        call(*arguments, headers=bearer("user-2"))


@both_transports
def test_only_the_control_token_loads_and_unloads(client):
    for call, ready_after in ((client.load_model, True), (client.unload_model, False)):
        with pytest.raises(InferenceServerException, match=UNAUTHENTICATED):
            call("arithmetic")
        with pytest.raises(InferenceServerException, match=FORBIDDEN):
            call("arithmetic", headers=bearer("user-2"))
        assert client.is_model_ready("arithmetic") is not ready_after
        call("arithmetic", headers=bearer("admin"))
        assert client.is_model_ready("arithmetic") is ready_after


@both_transports
def test_a_request_over_the_size_limit_is_refused_and_counted(transport, client, guarded):
    before = guarded.metric("stc_serving_requests_total", outcome="too_large")
    with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED|413"):
        look_up(transport, client, bearer("user-2"), count=600)
    assert guarded.metric("stc_serving_requests_total", outcome="too_large") == before + 1


def test_grpc_itself_refuses_a_request_far_over_the_size_limit(guarded, secrets):
    with (
        connect("grpc", guarded, secrets) as client,
        pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*larger than max"),
    ):
        look_up("grpc", client, bearer("user-2"), count=6000)


def test_a_stream_needs_a_token(guarded, secrets):
    answers = SimpleQueue()
    with connect("grpc", guarded, secrets) as client:
        client.start_stream(lambda result, error: answers.put(error))
        assert answers.get(timeout=60).status() == "StatusCode.UNAUTHENTICATED"


def test_grpc_health_needs_no_token(guarded, secrets):
    credentials = grpc.ssl_channel_credentials((secrets / "ca.pem").read_bytes())
    with grpc.secure_channel(guarded.address, credentials) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_neither_port_speaks_plain_text_beside_tls(guarded):
    with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        guarded.client.is_server_live()
    plain = tritonclient.http.InferenceServerClient(guarded.http_address)
    with closing(plain), pytest.raises((OSError, HTTPException)):
        plain.is_server_live()


@both_transports
def test_mutual_tls_admits_only_a_certificate_that_the_authority_signed(transport, mutual, secrets):
    for identity in (None, "stranger"):
        with (
            connect(transport, mutual, secrets, identity) as client,
            pytest.raises((InferenceServerException, OSError, HTTPException)),
        ):
            client.is_server_live()
    with connect(transport, mutual, secrets, "client") as client:
        look_up(transport, client)


def test_stc_infer_takes_an_authority_and_a_token(guarded, secrets, tmp_path):
    np.save(tmp_path / "ids.npy", [1])
    command = ("infer", "lookup", "-i", tmp_path / "ids.npy", "--server", guarded.address)
    command += ("--tls-ca", secrets / "ca.pem")
    assert "--token-file" in only_error(stc(*command))
    result = stc(*command, "--token-file", secrets / "tokens")
    assert result.stdout == "rows: float32 [1,4] 4 5 6 7\n"
