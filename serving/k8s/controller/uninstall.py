"""The last status of the NPUModels, which outlive the daemons and the controller."""

from datetime import UTC, datetime
from http import HTTPStatus

from daemonkit.k8s import Api, ApiError, Json
from serving.k8s.controller.status import ready_condition
from serving.k8s.npu_model import models_path

_MESSAGE = "no daemon serves NPUModels: the chart was uninstalled, or has them turned off"


async def mark_uninstalled(api: Api, namespace: str) -> None:
    path = models_path(namespace)
    try:
        models = [model async for page, _ in api.pages(path, {}) for model in page]
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:  # The CRD is not installed.
            return
        raise
    for model in models:
        try:
            patch = {"status": _status(model)}
            await api.merge(f"{path}/{model['metadata']['name']}/status", patch)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise


def _status(model: Json) -> Json:
    """A merge patch, which also removes every field that it does not set."""
    old, generation = model.get("status", {}), model["metadata"]["generation"]
    before = ready_condition(old)
    since = before.get("status") == "False" and before.get("lastTransitionTime")
    condition = {
        "type": "Ready",
        "status": "False",
        "reason": "Uninstalled",
        "message": _MESSAGE,
        "observedGeneration": generation,
        "lastTransitionTime": since or datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    counts = {"observedGeneration": generation, "desiredNodes": 0, "readyNodes": 0}
    return dict.fromkeys(old) | counts | {"conditions": [condition]}
