"""Requests to the Kubernetes API server, in plain JSON. None blocks, and each has a time limit."""

import json
import random
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from npu.errors import NpuError, quoted

Json = dict[str, Any]

_TIMEOUT_S = 10
# The server ends a watch after this long. One that it fails to end is on a dead connection.
_WATCH_S = (60, 90)
_PAGE_ITEMS = 250


class ApiError(NpuError):
    """A request failed. `status` is the server's answer, if it gave one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """Use it from one event loop."""

    def __init__(self, connection: Any) -> None:
        self._client = connection

    async def page(self, path: str, query: Mapping[str, object]) -> Json:
        return await self._request("GET", path, query)

    async def pages(self, path: str, query: Mapping[str, object]) -> AsyncIterator[Json]:
        """Naming no resourceVersion keeps a server that lags behind from answering."""
        rest: Json = {}
        while True:
            page = await self.page(path, {**query, "limit": _PAGE_ITEMS, **rest})
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            rest = {"continue": token}

    @asynccontextmanager
    async def watch(
        self, path: str, query: Mapping[str, object], version: str
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """The events after this resourceVersion, until the server ends the watch."""
        seconds = random.randint(*_WATCH_S)
        options = {"watch": True, "allowWatchBookmarks": True, "timeoutSeconds": seconds}
        query = {**query, **options, "resourceVersion": version}
        async with self._answer("GET", path, query, timeout_s=seconds + _TIMEOUT_S) as answer:
            yield (json.loads(line) async for line in answer.content)

    async def apply(self, path: str, manifest: Json) -> None:
        """Create or replace an object."""
        query = {"fieldManager": "stream-npu", "force": True}
        await self._request("PATCH", path, query, manifest, "application/apply-patch+yaml")

    async def merge(self, path: str, patch: Json) -> None:
        await self._request("PATCH", path, {}, patch, "application/merge-patch+json")

    async def delete(self, path: str, uid: str) -> None:
        """Never another object that has taken its name."""
        await self._request("DELETE", path, {}, {"preconditions": {"uid": uid}})

    async def _request(self, *request: Any) -> Json:
        async with self._answer(*request) as answer:
            parsed: Json = json.loads(await answer.read())
            return parsed

    @asynccontextmanager
    async def _answer(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: Json | None = None,
        content_type: str = "application/json",
        timeout_s: float = _TIMEOUT_S,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            # This reads the service account's token again when it may have been rotated.
            request = await self._client.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
            )
            timeout = aiohttp.ClientTimeout(total=timeout_s, connect=_TIMEOUT_S)
            reply = await self._client.call_api(*request, _request_timeout=timeout)
            async with reply.response as answer:
                if not answer.ok:
                    raise ApiError(f"{method} {path}: {await _refusal(answer)}", answer.status)
                yield answer
        except (aiohttp.ClientError, OSError, ValueError, config.ConfigException) as error:
            raise ApiError(f"{method} {path}: {str(error) or 'no answer in time'}") from error


@asynccontextmanager
async def connected() -> AsyncIterator[Api]:
    """With the pod's service account, or else the user's kubeconfig."""
    settings = client.Configuration()
    try:
        try:
            config.load_incluster_config(settings)
        except config.ConfigException:
            await config.load_kube_config(client_configuration=settings, persist_config=False)
        connection = client.ApiClient(settings)
    except Exception as error:  # A kubeconfig can be wrong in ways that have no common base.
        raise ApiError(
            f"cannot reach Kubernetes without a service account or a KUBECONFIG: {quoted(error)}"
        ) from error
    async with connection:
        yield Api(connection)


async def _refusal(answer: aiohttp.ClientResponse) -> str:
    if answer.content_type == "application/json":
        reason = (await answer.json()).get("message")
    else:
        reason = answer.reason
    advice = "; is the chart installed?" if answer.status == HTTPStatus.NOT_FOUND else ""
    return f"{answer.status} {reason}{advice}"
