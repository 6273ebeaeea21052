"""`stc unlabel`: removes the plugin's node labels, which the plugin leaves behind when it stops."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

from deviceplugin.options import ResourcePrefix, checked_prefix
from deviceplugin.resources import DEFAULT_PREFIX, label_names
from npu.errors import NpuError, quoted

_NODES_PER_PAGE = 100


def unlabel(resource_prefix: ResourcePrefix = DEFAULT_PREFIX) -> None:
    """Remove the device plugin's labels from every node of the Kubernetes cluster."""
    asyncio.run(_remove_labels(label_names(checked_prefix(resource_prefix))))


async def _remove_labels(names: Sequence[str]) -> None:
    from tenacity import retry, retry_if_exception, stop_after_attempt

    from daemonkit.k8s import NODES_PATH, Api, ApiError, connected, labels_of

    def is_throttled(error: BaseException) -> bool:
        return isinstance(error, ApiError) and error.status == HTTPStatus.TOO_MANY_REQUESTS

    # The client itself waits for as long as the server's Retry-After asks.
    retried = retry(
        retry=retry_if_exception(is_throttled), stop=stop_after_attempt(4), reraise=True
    )

    @retried
    async def labelled_nodes(api: Api) -> list[str]:
        return [
            node["metadata"]["name"]
            async for nodes, _ in api.pages(NODES_PATH, {"limit": _NODES_PER_PAGE})
            for node in nodes
            if labels_of(node).keys() & names
        ]

    failures = []
    async with connected() as api:
        for node in await labelled_nodes(api):
            try:
                await retried(api.label_node)(node, dict.fromkeys(names))
                print(f"unlabelled {node}")
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:  # The node has left since it was listed.
                    failures.append(f"cannot label node {quoted(node)}: {error}")
    if failures:
        raise NpuError("; ".join(failures))
