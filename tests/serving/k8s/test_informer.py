"""What a real API server will not do on request: fall silent, fail halfway, or send nonsense."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from daemonkit import k8s as api
from daemonkit.backoff import Backoff
from serving.k8s.informer import Informer

pytestmark = pytest.mark.anyio


def item(name, version, **fields):
    return {"metadata": {"name": name, "resourceVersion": version}, **fields}


def page(*items, **metadata):
    return web.json_response({"metadata": {"resourceVersion": "1", **metadata}, "items": items})


def events(*pairs):
    return web.Response(text="".join(json.dumps({"type": k, "object": x}) + "\n" for k, x in pairs))


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(Backoff, "next_s", lambda _: 0)
    monkeypatch.setattr(api, "_WATCH_S", (0, 0))
    monkeypatch.setattr(api, "_TIMEOUT_S", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@asynccontextmanager
async def after(*answers):
    """Gives each request's query, and the objects at each change. None is no answer."""
    queries, seen, script, finished = [], [], list(answers), asyncio.Event()

    async def answer(request):
        queries.append(request.query)
        if not script:
            finished.set()
        elif (response := script.pop(0)) is not None:
            return response
        await finished.wait()
        return web.Response(status=503)

    app = web.Application()
    app.router.add_get("/things", answer)
    async with (
        TestServer(app) as server,
        client.ApiClient(client.Configuration(host=str(server.make_url("")))) as connection,
    ):
        informer = Informer(
            api.Api(connection),
            "/things",
            lambda x: x["spec"],
            lambda: seen.append({**informer.objects}),
        )
        following = asyncio.create_task(informer.run())
        await finished.wait()
        following.cancel()
        yield queries, seen


async def test_a_watch_that_ends_or_is_throttled_is_resumed_from_the_last_bookmark():
    bookmark = events(("BOOKMARK", item("", "7")))
    async with after(page(), bookmark, web.Response(status=429)) as (queries, seen):
        assert [query.get("resourceVersion") for query in queries] == [None, "1", "7", "7"]
        assert seen == [{}]


async def test_a_server_that_fell_silent_is_listed_again_as_it_may_have_been_restored():
    before, restored = (
        page(item("a", "9", spec=2), resourceVersion="9"),
        page(item("a", "1", spec=1)),
    )
    async with after(before, None, restored) as (queries, seen):
        assert [query.get("resourceVersion") for query in queries] == [None, "9", None, "1"]
        assert seen == [{"a": 2}, {"a": 1}]


async def test_empty_pages_do_not_end_a_list():
    null = web.json_response({"metadata": {"resourceVersion": "1", "continue": "b"}, "items": None})
    async with after(page(**{"continue": "a"}), null, page(item("a", "1", spec=1))) as (_, seen):
        assert seen == [{"a": 1}]


async def test_neither_a_malformed_object_nor_an_unread_field_is_a_change():
    changes = [item("a", "2"), item("a", "3", spec=1, status=1), item("b", "4", spec=2)]
    watch = events(*(("MODIFIED", each) for each in changes))
    async with after(page(item("a", "1", spec=1), item("b", "1")), watch) as (_, seen):
        assert seen == [{"a": 1}, {"a": 1, "b": 2}]


async def test_a_list_that_fails_removes_nothing():
    a, b = item("a", "1", spec=1), item("b", "1", spec=2)
    expired = events(("ERROR", {"code": 410}))
    failures = (page(a, **{"continue": "b"}), web.Response(status=500), web.json_response({}))
    async with after(page(a, b), expired, *failures, page(b)) as (_, seen):
        assert seen == [{"a": 1, "b": 2}, {"b": 2}]
