"""An asynchronous Kubernetes client. Every request has a timeout.

Objects are plain JSON: the generated model classes cost memory, and may refuse a newer field.
"""

import asyncio
import json
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from npu.errors import NpuError, quoted

Json = dict[str, Any]

NODES_PATH = "/api/v1/nodes"

_TIMEOUT_S = 10
# The server ends a watch after this long. One that it fails to end is on a dead connection.
_WATCH_S = (60, 90)
_PAGE_ITEMS = 250
_MAX_RETRY_AFTER_S = 60
# The parameter keeps the client from encoding the body itself.
_APPLY = "application/apply-patch+yaml; charset=utf-8"
_ADVICE: Mapping[int, str] = {
    HTTPStatus.FORBIDDEN: "; check its RBAC role",
    HTTPStatus.NOT_FOUND: "; is the chart installed?",
}


class ApiError(NpuError):
    """A request failed. `status` is the HTTP status, if the server answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """After a Retry-After header, every request waits that long. Use it from one event loop."""

    def __init__(self, connection: Any) -> None:
        self._client = connection
        self._retry_at_s = 0.0

    async def pages(
        self, path: str, query: Mapping[str, object]
    ) -> AsyncGenerator[tuple[list[Json], str]]:
        """Each page's items, and the list's resourceVersion. Any page may be short or empty.

        The query has no resourceVersion, so that a lagging server cannot answer with stale data.
        """
        query = {"limit": _PAGE_ITEMS, **query}
        while True:
            match await self._request("GET", path, query):
                case {"metadata": {"resourceVersion": str(version)} as metadata, "items": items}:
                    yield items or [], version
                case _:
                    raise ApiError(f"GET {path}: the answer is not a list")
            if not (token := metadata.get("continue")):
                return
            query = {**query, "continue": token}

    @asynccontextmanager
    async def watch(
        self, path: str, query: Mapping[str, object], version: str
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """The events after this resourceVersion, until the server ends the watch."""
        seconds = random.randint(*_WATCH_S)
        options = {"watch": True, "allowWatchBookmarks": True, "timeoutSeconds": seconds}
        query = {**query, **options, "resourceVersion": version}
        async with self._response("GET", path, query, timeout_s=seconds + _TIMEOUT_S) as answer:
            yield (json.loads(line) async for line in answer.content)

    async def get(self, path: str) -> Json:
        return dict(await self._request("GET", path, {}))

    async def apply(self, path: str, manifest: Json) -> None:
        """Create or replace an object, by server-side apply."""
        query = {"fieldManager": "stream-npu", "force": True}
        # The server reads this as YAML, which does not take JSON's escaped surrogate pairs.
        body = json.dumps(manifest, ensure_ascii=False)
        await self._request("PATCH", path, query, body, _APPLY)

    async def create(self, path: str, manifest: Json, *, dry_run: bool = False) -> Json:
        """The object as the server has stored it, or in a dry run would have."""
        query = {"dryRun": "All"} if dry_run else {}
        return dict(await self._request("POST", path, query, manifest))

    async def replace(self, path: str, manifest: Json) -> Json:
        """The object as stored. The manifest's resourceVersion protects a newer one."""
        return dict(await self._request("PUT", path, {}, manifest))

    async def merge(self, path: str, patch: Json) -> None:
        await self._request("PATCH", path, {}, patch, "application/merge-patch+json")

    async def label_node(self, node: str, labels: Mapping[str, str | None]) -> None:
        """Set these labels and leave the others. None removes one."""
        await self.merge(f"{NODES_PATH}/{node}", {"metadata": {"labels": dict(labels)}})

    async def delete(self, path: str, uid: str) -> None:
        """The uid protects a newer object of the same name."""
        await self._request("DELETE", path, {}, {"preconditions": {"uid": uid}})

    async def _request(self, *request: Any) -> Any:
        async with self._response(*request) as answer:
            return json.loads(await answer.read())

    @asynccontextmanager
    async def _response(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: Json | str | None = None,
        content_type: str = "application/json",
        timeout_s: float = _TIMEOUT_S,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if (wait_s := self._retry_at_s - time.monotonic()) > 0:
            await asyncio.sleep(wait_s)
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
                    self._note_retry_after(answer.headers.get("Retry-After", ""))
                    raise ApiError(f"{method} {path}: {await _error_text(answer)}", answer.status)
                yield answer
        except (aiohttp.ClientError, OSError, ValueError, config.ConfigException) as error:
            raise ApiError(f"{method} {path}: {str(error) or 'timed out'}") from error

    def _note_retry_after(self, retry_after: str) -> None:
        """An overloaded server says how many seconds to stay away."""
        if retry_after.isdecimal():
            until_s = time.monotonic() + min(int(retry_after), _MAX_RETRY_AFTER_S)
            self._retry_at_s = max(self._retry_at_s, until_s)


@asynccontextmanager
async def connected() -> AsyncIterator[Api]:
    """A client with the pod's service account, or else the user's kubeconfig."""
    settings = client.Configuration()
    try:
        try:
            config.load_incluster_config(settings)
            # HTTPS_PROXY is for models' sources. Clusters exempt their own addresses by a range in
            # NO_PROXY, which aiohttp does not understand.
            settings.client_session_kwargs = {"trust_env": False}
        except config.ConfigException:
            await config.load_kube_config(client_configuration=settings, persist_config=False)
        connection = client.ApiClient(settings)
    except Exception as error:  # A kubeconfig can be wrong in ways that have no common base.
        raise ApiError(
            f"found no service account and no usable kubeconfig ({quoted(error)}); "
            "set KUBECONFIG, or run in a pod"
        ) from error
    async with connection:
        yield Api(connection)


def labels_of(manifest: Json) -> dict[str, str]:
    return dict(manifest["metadata"].get("labels", {}))


async def _error_text(answer: aiohttp.ClientResponse) -> str:
    reason = answer.reason
    with suppress(ValueError, LookupError, TypeError):  # A proxy's body may be anything, or empty.
        reason = json.loads(await answer.read())["message"]
    return f"{answer.status} {reason}{_ADVICE.get(answer.status, '')}"
