"""The kubelet's pod-resources service, on a real Unix socket."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from deviceplugin.kubelet.podresources import KUBELET_STARTUP_S, POD_RESOURCES
from deviceplugin.kubelet.sockets import address

ListResponse = POD_RESOURCES.message("ListPodResourcesResponse")


def pod(name, resource, *device_ids):
    """A pod of the namespace "team", whose container "main" holds the devices."""
    devices = [{"resource_name": resource, "device_ids": device_ids}]
    return {"name": name, "namespace": "team", "containers": [{"name": "main", "devices": devices}]}


def claiming_pod(name, driver, *device_names):
    """Like `pod`, with devices that are claimed through DRA."""
    devices = [{"driver_name": driver, "device_name": each} for each in device_names]
    container = {"name": "main", "dynamic_resources": [{"claim_resources": devices}]}
    return {"name": name, "namespace": "team", "containers": [container]}


def reply(*pods):
    return ListResponse(pod_resources=pods).SerializeToString()


class FakePodResources:
    """`answer` is the bytes of the reply, or a function of the call's context that gives them."""

    def __init__(self, folder):
        self.folder = folder
        self.answer = reply()
        self._server = None

    def start(self, age_s=KUBELET_STARTUP_S):
        methods = {"List": grpc.unary_unary_rpc_method_handler(self._list)}
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        self._server = grpc.server(ThreadPoolExecutor(1), [service])
        self._server.add_insecure_port(address(self.folder / "kubelet.sock"))
        self._server.start()
        os.utime(self.folder / "kubelet.sock", (time.time() - age_s,) * 2)

    def stop(self):
        self._server.stop(None).wait()

    def _list(self, request, context):
        return self.answer(context) if callable(self.answer) else self.answer
