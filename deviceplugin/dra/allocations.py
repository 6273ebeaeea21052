"""What the API server says of a claim and of the node, since the kubelet sends only names."""

import re
from http import HTTPStatus
from urllib.parse import quote

from daemonkit.k8s import NODES_PATH, Api, ApiError, Json
from deviceplugin.dra.claims import Claim, ClaimedDevice
from npu.errors import DeviceError, InputError, quoted

RESOURCE_API = "/apis/resource.k8s.io/v1"

_FIRST_CONTAINERD_WITH_CDI = (1, 7, 2)  # Before it, the kubelet's CDI devices are ignored.
_RESERVE = {"reserve": True}  # The configuration of the daemon's DeviceClass.


class Allocations:
    def __init__(self, api: Api, driver: str, node: str) -> None:
        self._api, self._driver, self._node = api, driver, node

    async def read(self, namespace: str, name: str, uid: str) -> Claim | None:
        """The claim, or None if it is deleted or has none of this node's devices."""
        path = f"{RESOURCE_API}/namespaces/{quote(namespace, '')}/resourceclaims/{quote(name, '')}"
        try:
            manifest = await self._api.get(path)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        allocation = manifest.get("status", {}).get("allocation", {}).get("devices", {})
        devices = tuple(
            # A subrequest is REQUEST/SUBREQUEST, and a container names only the request.
            ClaimedDevice(
                each["device"], each["request"].split("/")[0], bool(each.get("adminAccess"))
            )
            for each in allocation.get("results", ())
            if (each["driver"], each["pool"]) == (self._driver, self._node)
        )
        if manifest["metadata"]["uid"] != uid or not devices:
            return None
        return Claim(uid, namespace, name, devices, self._reserves(allocation))

    async def check_runtime(self) -> None:
        """Without CDI a runtime starts the container as if it had no claim, and says nothing."""
        node = await self._api.get(f"{NODES_PATH}/{self._node}")
        runtime = node.get("status", {}).get("nodeInfo", {}).get("containerRuntimeVersion", "")
        version = re.match(r"containerd://v?(\d+)\.(\d+)\.(\d+)", runtime)
        if version and tuple(map(int, version.groups())) < _FIRST_CONTAINERD_WITH_CDI:
            raise DeviceError(
                f"the runtime of node {self._node}, {quoted(runtime)}, has no CDI, so it cannot "
                "give a container a claimed device; use containerd 2, or 1.7.2 or later with "
                "`enable_cdi = true`, or ask the device plugin for a card"
            )

    def _reserves(self, allocation: Json) -> bool:
        ours = [
            (each["source"], each["opaque"].get("parameters"))
            for each in allocation.get("config", ())
            if each.get("opaque", {}).get("driver") == self._driver
        ]
        if any(each != ("FromClass", _RESERVE) for each in ours):
            raise InputError(
                f"{self._driver} takes no opaque parameters; remove them from the `config` of "
                "the claim or of its DeviceClass"
            )
        return bool(ours)
