"""Every route and call that the two servers register, so that a new one is tested unasked."""

import os
import re

import aiohttp
import grpc
import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry

from npu.hardware.access.holder import held_clusters
from serving.api.kserve.grpc.protocol import METHODS
from serving.app import run_daemon
from serving.models.model_control import ControlSettings
from serving.security.credentials import Credentials
from serving.settings import Settings

pytestmark = pytest.mark.anyio

INFERENCE = "/inference.GRPCInferenceService"
# The kubelet has no token to send.
OPEN = {
    "/health",
    "/v2/health/live",
    "/v2/health/ready",
    "/v2/models/m/ready",
    "/v2/models/m/versions/1/ready",
    f"{INFERENCE}/ServerLive",
    f"{INFERENCE}/ServerReady",
    f"{INFERENCE}/ModelReady",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
}
CONTROL = {
    "/v2/repository/models/m/load",
    "/v2/repository/models/m/unload",
    f"{INFERENCE}/RepositoryModelLoad",
    f"{INFERENCE}/RepositoryModelUnload",
}
COUNTED = {
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/classify",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v2/models/m/generate",
    "/v2/models/m/generate_stream",
    "/v2/models/m/versions/1/generate",
    "/v2/models/m/versions/1/generate_stream",
    "/v2/models/m/infer",
    "/v2/models/m/versions/1/infer",
    f"{INFERENCE}/ModelInfer",
    f"{INFERENCE}/ModelStreamInfer",
}
REFUSALS = {
    401: "unauthenticated",
    403: "forbidden",
    grpc.StatusCode.UNAUTHENTICATED: "unauthenticated",
    grpc.StatusCode.PERMISSION_DENIED: "forbidden",
}


@pytest.fixture
def registered(monkeypatch):
    """The HTTP method, or `grpc`, and the path of all that a daemon registers from now on."""
    found = []
    make_handler, make_runner = grpc.method_handlers_generic_handler, web.AppRunner

    def handler(service, methods):
        found.extend(("grpc", f"/{service}/{name}") for name in methods)
        return make_handler(service, methods)

    def runner(application, **options):
        for route in application.router.routes():
            path = route.resource.canonical.replace("{version}", "1")
            found.append((route.method, re.sub(r"\{\w+\}", "m", path)))
        return make_runner(application, **options)

    monkeypatch.setattr(grpc, "method_handlers_generic_handler", handler)
    monkeypatch.setattr(web, "AppRunner", runner)
    return found


async def status_of(daemon, method, path, headers):
    if method != "grpc":
        url = f"http://{daemon.http}{path}"
        async with aiohttp.request(method, url, headers=headers) as response:
            return response.status
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(str(daemon.grpc), options) as channel:
        # On the wire, every kind of call is a stream both ways.
        call = channel.unary_stream(path)(b"", metadata=tuple(headers.items()), timeout=60)
        try:
            return grpc.StatusCode.OK if await call.read() else await call.code()
        except grpc.aio.AioRpcError as error:
            return error.code()


@pytest.mark.parametrize("token", [None, "guess", "user"])
async def test_only_probes_are_open_and_each_inference_is_counted(tmp_path, registered, token):
    for name in ("user", "operator"):
        (tmp_path / name).write_text(name)
    tokens = Credentials(token_file=tmp_path / "user", control_token_file=tmp_path / "operator")
    settings = Settings(ControlSettings(), tmp_path, credentials=tokens)
    headers = {"authorization": f"Bearer {token}"} if token else {}
    prometheus, seen, expected = CollectorRegistry(), {}, {}

    def requests():
        samples = (sample for family in prometheus.collect() for sample in family.samples)
        return sum(x.value for x in samples if x.name == "stc_serving_requests_total")

    async with run_daemon(settings, held_clusters(os.environ), prometheus) as daemon:
        for method, path in registered:
            before = requests()
            status = await status_of(daemon, method, path, headers)
            seen[method, path] = (REFUSALS.get(status), requests() - before)
            if token == "user":
                refusal = "forbidden" if path in CONTROL else None
            else:
                refusal = None if path in OPEN else "unauthenticated"
            expected[method, path] = (refusal, int(path in COUNTED))
    assert seen == expected
    known = {*OPEN, *CONTROL, *COUNTED, *(method.path for method in METHODS.values())}
    assert known <= {path for _, path in registered}
