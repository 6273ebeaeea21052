"""Single requests, to a stand-in for the API server or for a proxy in front of it."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio import config

from daemonkit.k8s import ApiError, connected

pytestmark = pytest.mark.anyio


@pytest.fixture
async def answered(monkeypatch):
    """Makes a request as a pod does, and has it answered so."""
    answers = []

    async def answer(request):
        return answers.pop()

    async def request(response):
        answers.append(response)
        await api.merge("/thing", {})

    async with RawTestServer(answer) as server:
        url = str(server.make_url(""))
        monkeypatch.setattr(config, "load_incluster_config", lambda x: setattr(x, "host", url))
        async with connected() as api:
            yield request


@pytest.mark.parametrize("body", ["", "null", "[]", "{}", "<html>"])
async def test_a_refusal_keeps_its_status_whatever_its_body(answered, body):
    with pytest.raises(ApiError, match="PATCH /thing: 503 Service Unavailable") as caught:
        await answered(web.Response(status=503, text=body, content_type="application/json"))
    assert caught.value.status == 503


@pytest.mark.parametrize(("header", "waits_s"), [("30", [30]), ("9999", [60]), ("soon", [])])
async def test_the_next_request_waits_as_long_as_the_server_asks(
    answered, monkeypatch, header, waits_s
):
    waited_s, sleep = [], asyncio.sleep
    with pytest.raises(ApiError):
        await answered(web.Response(status=429, headers={"Retry-After": header}))
    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "sleep", lambda seconds: sleep(0, waited_s.append(seconds)))
        await answered(web.json_response({}))
    assert waited_s == pytest.approx(waits_s, abs=10)


async def test_a_pod_reaches_its_api_server_past_the_proxy_for_models(answered, monkeypatch):
    async def refuse(request):
        return web.Response(status=502)

    async with RawTestServer(refuse) as proxy:
        monkeypatch.setenv("http_proxy", str(proxy.make_url("")))
        monkeypatch.setenv("no_proxy", "127.0.0.0/8")
        with pytest.raises(ApiError, match="409 the server's own answer"):
            await answered(web.json_response({"message": "the server's own answer"}, status=409))
