"""An informer: a local cache of Kubernetes objects, kept up to date by list and watch."""

import asyncio
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Generic, TypeVar

from daemonkit.backoff import Backoff
from daemonkit.k8s import Api, ApiError, Json
from npu.errors import quoted

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

# A watch that ends sooner than this does not reset the back-off.
_MIN_HEALTHY_WATCH_S = 5


class Informer(Generic[_T]):
    """`objects` maps each name to what `read` returned. `on_change` is called when that changes.

    While the API server is unreachable the objects stay as they were, and `current` is False.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        read: Callable[[Json], _T],
        on_change: Callable[[], None],
        **selectors: str,
    ) -> None:
        self._api, self._path, self._selectors = api, path, selectors
        self._read, self._on_change = read, on_change
        self._version = ""
        self.objects: dict[str, _T] = {}
        self.listed = self.current = False

    async def run(self) -> None:
        """Run until cancelled."""
        backoff = Backoff(0.5, 15)
        while True:
            started_s = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._watch()
            except Exception as error:  # No response, however odd, may stop the informer.
                self.current = False
                # List again: the version may have expired. Or the server was restored from a
                # backup, and would accept a watch from a future version and send no events.
                if not isinstance(error, ApiError) or error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    self._version = ""
                _log.warning("cannot watch Kubernetes, and will try again: %s", error)
            if time.monotonic() - started_s > _MIN_HEALTHY_WATCH_S and self.current:
                backoff.reset()
            else:
                await asyncio.sleep(backoff.next_s())

    async def _list(self) -> None:
        """Nothing changes until the last page is in."""
        objects: dict[str, _T] = {}
        async for page in self._api.pages(self._path, self._selectors):
            manifests, version = page
            for manifest in manifests:
                self._store(manifest, objects)
        self.objects, self._version, self.listed = objects, version, True
        self._on_change()

    async def _watch(self) -> None:
        async with self._api.watch(self._path, self._selectors, self._version) as events:
            self.current = True
            async for event in events:
                kind, manifest = event["type"], event["object"]
                if kind == "ERROR":
                    message = f"watching {self._path}: {manifest.get('message')}"
                    raise ApiError(message, manifest.get("code"))
                self._version = manifest["metadata"]["resourceVersion"]
                if kind != "BOOKMARK":
                    self._handle_event(kind, manifest)

    def _handle_event(self, kind: str, manifest: Json) -> None:
        name = manifest["metadata"]["name"]
        before = self.objects.get(name)
        if kind == "DELETED":
            self.objects.pop(name, None)
        else:
            self._store(manifest, self.objects)
        if self.objects.get(name) != before:
            self._on_change()

    def _store(self, manifest: Json, objects: dict[str, _T]) -> None:
        """An object that cannot be read keeps its last good value."""
        name = manifest["metadata"]["name"]
        try:
            objects[name] = self._read(manifest)
        except Exception as error:  # However it is malformed, the others must still be read.
            _log.error("ignoring %s in %s: %r", quoted(name), self._path, error)
            if name in self.objects:
                objects[name] = self.objects[name]
