"""The few requests that we make of the Kubernetes API server. Each blocks, for a bounded time."""

import json
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

from kubernetes import client, config

from npu.errors import NpuError, quoted

_TIMEOUT_S = 10
_NODES_PER_PAGE = 100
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
            for node in page["items"]:
                yield node["metadata"]["name"], node["metadata"].get("labels", {})
            if not (token := page["metadata"].get("continue")):
                return
            rest = {"_continue": token}


def _request(purpose: str, method: Callable[..., Any], *arguments: object, **options: Any) -> Any:
    """The answer as plain JSON: the client's models cost memory, and may refuse a newer field."""
    try:
        response = method(
            *arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_S
        )
        return json.loads(response.data)
    except client.ApiException as error:
        answer = f"{error.status} {quoted(error.reason)}"
        advice = "; check its RBAC role" if error.status == HTTPStatus.FORBIDDEN else ""
        raise ApiError(f"cannot {purpose}: {answer}{advice}", error.status) from error
    except Exception as error:  # From urllib3, ssl, a credential plugin, or an answer not in JSON.
        raise ApiError(f"cannot {purpose}: {quoted(error)}") from error
