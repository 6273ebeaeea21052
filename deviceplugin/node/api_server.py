"""The few requests that we make of the Kubernetes API server. Each blocks, for a bounded time."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any

from kubernetes import client, config

from npu.errors import NpuError, quoted

_TIMEOUT_S = 10
_NODES_PER_PAGE = 100
_THROTTLED_RETRIES = 3
_MAX_RETRY_AFTER_S = 60
_EVENT_NAMESPACE = "default"  # A Node has none, and Kubernetes keeps the events about it here.


class ApiError(NpuError):
    """A request failed. `status` is the server's answer, if it gave one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ApiServer:
    def __init__(self) -> None:
        """Take the pod's service account, or else the user's kubeconfig."""
        settings = client.Configuration()
        try:
            try:
                config.load_incluster_config(settings)
            except config.ConfigException:
                config.load_kube_config(client_configuration=settings, persist_config=False)
            settings.retries = False
            self._core = client.CoreV1Api(client.ApiClient(settings))
        except Exception as error:  # A malformed kubeconfig raises errors of every kind.
            raise ApiError(
                f"found no service account and no usable kubeconfig ({quoted(error)}); "
                "set KUBECONFIG, or run in a pod"
            ) from error

    def label_node(self, node: str, labels: Mapping[str, str | None]) -> None:
        """Set these labels and leave the others. None removes one."""
        patch = {"metadata": {"labels": dict(labels)}}
        _request(f"label node {quoted(node)}", self._core.patch_node, node, patch)

    def create_event(self, event: Mapping[str, object]) -> None:
        _request("create an event", self._core.create_namespaced_event, _EVENT_NAMESPACE, event)

    def nodes(self) -> Iterator[tuple[str, Mapping[str, str]]]:
        """The name and the labels of each node."""
        rest: dict[str, str] = {}
        while True:
            page = _request("list nodes", self._core.list_node, limit=_NODES_PER_PAGE, **rest)
            for node in page["items"] or ():
                yield node["metadata"]["name"], node["metadata"].get("labels", {})
            if not (token := page["metadata"].get("continue")):
                return
            rest = {"_continue": token}


def _request(purpose: str, method: Callable[..., Any], *arguments: object, **options: Any) -> Any:
    """The answer as plain JSON: the client's models cost memory, and may refuse a newer field."""
    try:
        send = partial(
            method, *arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_S
        )
        return json.loads(_heeding_retry_after(send).data)
    except client.ApiException as error:
        answer = f"{error.status} {quoted(error.reason)}"
        advice = "; check its RBAC role" if error.status == HTTPStatus.FORBIDDEN else ""
        raise ApiError(f"cannot {purpose}: {answer}{advice}", error.status) from error
    except Exception as error:  # From urllib3, ssl, a credential plugin, or an answer not in JSON.
        raise ApiError(f"cannot {purpose}: {quoted(error)}") from error


def _heeding_retry_after(send: Callable[[], Any]) -> Any:
    """An overloaded server has done nothing, and says how many seconds to stay away."""
    for _ in range(_THROTTLED_RETRIES):
        try:
            return send()
        except client.ApiException as error:
            seconds = (error.headers or {}).get("Retry-After", "")
            if not seconds.isdecimal():
                raise
            time.sleep(min(int(seconds), _MAX_RETRY_AFTER_S))
    return send()
