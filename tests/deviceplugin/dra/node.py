"""A node with the driver, a real API server, and the test as its scheduler and kubelet."""

import json
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import grpc

from deviceplugin.dra import protocol
from deviceplugin.dra.slices import SLICES_PATH
from deviceplugin.kubelet.sockets import CHANNEL_OPTIONS, DRA_SOCKET, address
from tests.support.control_plane import NODES
from tests.support.daemons import wait_until
from tests.support.fake_kubelet import PATIENCE_S
from tests.support.plugins import running_plugin

DRIVER = "npu.stream.com"
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
GATES = "--feature-gates=DRAPartitionableDevices=true,DRADeviceTaints=true"
RESERVE = {"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": {"reserve": True}}}


class DraNode:
    def __init__(self, api, state_dir, kubelet):
        self.api, self.state_dir, self.kubelet = api, state_dir, kubelet
        self.name = f"node-{uuid.uuid4().hex[:8]}"
        self.socket = kubelet.folder.parent / "registry" / DRA_SOCKET
        self.socket.parent.mkdir()
        self.cdi_dir = kubelet.folder.parent / "cdi"
        self.slices_path = f"{SLICES_PATH}?fieldSelector=spec.nodeName={self.name}"
        self.uid = api.create(NODES, {"metadata": {"name": self.name}})["metadata"]["uid"]

    @contextmanager
    def running(self, cards=2, before=(), **settings):
        groups = [*before, {"count": cards, "mode": "dra"}]
        with running_plugin(self.state_dir, self.kubelet, groups, self.name, **settings):
            self.call(protocol.GET_INFO)
            yield

    def slices(self):
        return self.api.get(self.slices_path)["items"]

    def devices(self):
        return {d["name"]: d for each in self.slices() for d in each["spec"].get("devices", ())}

    def wait_for_devices(self, *names):
        wait_until(lambda: self.devices().keys() == set(names))

    def taints(self):
        """The effects on each device that has any."""
        tainted = {
            name: each["taints"] for name, each in self.devices().items() if "taints" in each
        }
        return {name: [each["effect"] for each in taints] for name, taints in tainted.items()}

    def claim(self, *devices, config=(), **result):
        """A claim to which the scheduler has allocated these devices."""
        exactly = {"deviceClassName": DRIVER, "count": len(devices)}
        requests = [{"name": "npu", "exactly": exactly}]
        manifest = {
            "metadata": {"generateName": "claim-"},
            "spec": {"devices": {"requests": requests}},
        }
        metadata = self.api.create(CLAIMS, manifest)["metadata"]
        common = {"request": "npu", "driver": DRIVER, "pool": self.name} | result
        allocation = {"results": [common | {"device": each} for each in devices], "config": config}
        status = {"status": {"allocation": {"devices": allocation}}}
        self.api.patch(f"{CLAIMS}/{metadata['name']}/status", status)
        return {field: metadata[field] for field in ("namespace", "name", "uid")}

    def delete(self, claim):
        self.api.delete(f"{CLAIMS}/{claim['name']}")

    def channel(self):
        return grpc.insecure_channel(address(self.socket), CHANNEL_OPTIONS)

    def call(self, method, **fields):
        wait_until(self.socket.exists)
        with self.channel() as channel:
            request = method.request(**fields)
            return method.stub(channel)(request, timeout=PATIENCE_S, wait_for_ready=True)

    def prepare(self, claim):
        return self._answer(protocol.PREPARE, claim)

    def unprepare(self, claim):
        return self._answer(protocol.UNPREPARE, claim)

    def cdi_files(self):
        return sorted(self.cdi_dir.glob("*.json"))

    def container(self, prepared):
        """What a runtime makes of the devices' CDI names, in the form of an Allocate's answer."""
        edits = {}
        for spec in (json.loads(path.read_text()) for path in self.cdi_files()):
            for device in spec["devices"]:
                name = f"{spec['kind']}={device['name']}"
                edits[name] = spec["containerEdits"] | device["containerEdits"]
        chosen = [edits[name] for device in prepared.devices for name in device.cdi_device_ids]
        mounts = [
            SimpleNamespace(
                host_path=mount["hostPath"],
                container_path=mount["containerPath"],
                read_only="ro" in mount["options"],
            )
            for each in chosen
            for mount in each["mounts"]
        ]
        envs = dict(variable.split("=") for each in chosen for variable in each["env"])
        return SimpleNamespace(mounts=mounts, envs=envs)

    def _answer(self, method, claim):
        answers = self.call(method, claims=[claim]).claims
        assert list(answers) == [claim["uid"]]
        return answers[claim["uid"]]
