"""Generates the callers' bearer token, into a Secret that the chart leaves empty.

A token made by a template would change whenever the chart is rendered with no view of the cluster,
as `helm template` and Argo CD do.
"""

import asyncio
import logging
import secrets
from contextlib import suppress

from daemonkit.k8s import Api, ApiError, Json
from serving.k8s.informer import Informer

_log = logging.getLogger(__name__)

_KEY = "tokens"
_RETRY_S = 2


async def keep_token(api: Api, namespace: str, secret: str) -> None:
    """Run until cancelled. A token is written whenever the Secret has none, and never replaced."""
    path = f"/api/v1/namespaces/{namespace}/secrets"
    changed = asyncio.Event()
    empty = Informer(
        api, path, _version_if_empty, changed.set, fieldSelector=f"metadata.name={secret}"
    )
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(empty.run())
        while True:
            changed.clear()
            if version := empty.objects.get(secret):
                await _write_token(api, f"{path}/{secret}", version)
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_S if version else None):
                    await changed.wait()


def _version_if_empty(manifest: Json) -> str | None:
    return None if manifest.get("data", {}).get(_KEY) else manifest["metadata"]["resourceVersion"]


async def _write_token(api: Api, path: str, version: str) -> None:
    """The version protects a token that someone else has written meanwhile."""
    patch = {"metadata": {"resourceVersion": version}, "stringData": {_KEY: secrets.token_hex(32)}}
    try:
        await api.merge(path, patch)
    except ApiError as error:
        _log.warning("cannot write a token, and will try again: %s", error)
    else:
        _log.info("wrote a new token to %s", path)
