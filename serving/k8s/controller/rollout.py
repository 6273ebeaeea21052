"""The controller's readiness, by which `helm --wait` learns that the new daemons can start."""

from daemonkit.k8s import Api, Json
from serving.k8s.informer import Informer


class Rollout:
    """`has_succeeded` turns true for good once a daemon of the current revision is available."""

    def __init__(self, api: Api, namespace: str, daemon_set: str) -> None:
        self.has_succeeded = False
        self._sets = Informer(
            api,
            f"/apis/apps/v1/namespaces/{namespace}/daemonsets",
            has_updated_pod_available,
            self._note_change,
            fieldSelector=f"metadata.name={daemon_set}",
        )

    async def run(self) -> None:
        await self._sets.run()

    def _note_change(self) -> None:
        self.has_succeeded |= any(self._sets.objects.values())


def has_updated_pod_available(daemon_set: Json) -> bool:
    """It has if more pods are available than are outdated."""
    status = daemon_set["status"]
    outdated = status["currentNumberScheduled"] - status.get("updatedNumberScheduled", 0)
    is_current = status.get("observedGeneration") == daemon_set["metadata"]["generation"]
    return bool(is_current and status.get("numberAvailable", 0) > outdated)
