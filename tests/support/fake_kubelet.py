"""A fake kubelet on a real Unix socket, with the habits of the real one that matter to a plugin.

Its channels keep gRPC's limit of 4 MiB a message, as the real one's do.
"""

import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from deviceplugin.kubelet import protocol
from deviceplugin.kubelet.sockets import address

PATIENCE_S = 60


class Connection:
    """The kubelet's side of one registration."""

    def __init__(self, folder, request):
        self.request = request
        self.socket = folder / request.endpoint
        self.devices = None  # The latest list, as {id: health}.
        self._channel = grpc.insecure_channel(address(self.socket))
        self._listings = queue.Queue()
        self._stream = None
        self.options = self._call(
            "GetDevicePluginOptions", protocol.Empty(), protocol.DevicePluginOptions
        )

    def watch(self, on_end):
        """Open the device stream. It is never opened again."""
        stub = self._channel.unary_stream(
            "/v1beta1.DevicePlugin/ListAndWatch",
            response_deserializer=protocol.ListAndWatchResponse.FromString,
        )
        self._stream = stub(b"")
        threading.Thread(target=self._receive, args=(on_end,), daemon=True).start()

    def next_listing(self):
        """The next message as {id: health}, or None once the stream has ended."""
        return self._listings.get(timeout=PATIENCE_S)

    def wait_for_unhealthy(self, *device_ids):
        """Read lists up to one in which exactly these devices are unhealthy."""
        while {k for k, v in self.next_listing().items() if v != "Healthy"} != set(device_ids):
            pass

    def prefer(self, available, size, required=()):
        container = {
            "available_deviceIDs": available,
            "must_include_deviceIDs": required,
            "allocation_size": size,
        }
        request = protocol.PreferredAllocationRequest(container_requests=[container])
        reply = self._call("GetPreferredAllocation", request, protocol.PreferredAllocationResponse)
        return list(reply.container_responses[0].deviceIDs)

    def allocate(self, *containers):
        """Each argument is the list of device ids of one container."""
        request = protocol.AllocateRequest(
            container_requests=[{"devices_ids": ids} for ids in containers]
        )
        return self._call("Allocate", request, protocol.AllocateResponse).container_responses

    def end_stream(self):
        self._stream.cancel()

    def close(self):
        self._channel.close()

    def _call(self, method, request, response_type):
        stub = self._channel.unary_unary(
            f"/v1beta1.DevicePlugin/{method}",
            type(request).SerializeToString,
            response_type.FromString,
        )
        return stub(request, timeout=PATIENCE_S)

    def _receive(self, on_end):
        with suppress(grpc.RpcError):
            for listing in self._stream:
                self.devices = {device.ID: device.health for device in listing.devices}
                self._listings.put(self.devices)
        on_end(self)
        self._listings.put(None)


class FakeKubelet:
    def __init__(self, folder):
        self.folder = folder
        self.refusals = []  # (status code, message) for the next calls of Register
        self.streams_to_forget = 0  # So many of the next registrations are never watched.
        self.checkpoint = {}  # What each pod was given; its restarts get that, with no new call.
        self._booked = defaultdict(set)  # by resource, as the real one keeps separate books
        self._registrations = defaultdict(queue.Queue)
        self._connections = []
        self._current = {}
        self._ended = queue.Queue()
        self._server = None

    def start(self):
        """Delete every socket in the folder, then listen."""
        self.folder.mkdir(exist_ok=True)
        for socket in filter(lambda path: path.is_socket(), self.folder.iterdir()):
            socket.unlink(missing_ok=True)
        register = grpc.unary_unary_rpc_method_handler(
            self._register, protocol.RegisterRequest.FromString, protocol.Empty.SerializeToString
        )
        service = grpc.method_handlers_generic_handler(
            "v1beta1.Registration", {"Register": register}
        )
        self._server = grpc.server(ThreadPoolExecutor(2), [service])
        self._server.add_insecure_port(address(self.folder / "kubelet.sock"))
        self._server.start()

    def stop(self):
        if self._server:
            self._server.stop(grace=PATIENCE_S).wait()
        while self._connections:
            self._connections.pop().close()

    def next_registration(self, resource="stream.com/npu"):
        return self._registrations[resource].get(timeout=PATIENCE_S)

    def clean_up_by_name(self):
        """Notice an ended stream as an older kubelet does: drop whoever has its resource now."""
        ended = self._ended.get(timeout=PATIENCE_S)
        self._current[ended.request.resource_name].end_stream()

    def admit(self, pod, limits, init_limits=None):
        """What the pod's container gets of all its resources, or None if there are too few.

        The init container's devices are handed on.
        """
        merged = protocol.AllocateResponse().container_responses.add()
        for resource, size in limits.items():
            reused = self._choose(resource, (init_limits or {}).get(resource, 0), set())
            if reused:
                self._current[resource].allocate(reused)
            chosen = self._choose(resource, size, reused)
            if len(chosen) < size:
                return None
            self._booked[resource] |= chosen
            merged.MergeFrom(self._current[resource].allocate(chosen)[0])
        self.checkpoint[pod] = merged
        return merged

    def _choose(self, resource, size, reused):
        """A preference is only advice, and is not sought if the reused devices are enough."""
        connection = self._current[resource]
        healthy = {name for name, health in connection.devices.items() if health == "Healthy"}
        free = healthy - self._booked[resource] - reused
        advice = []
        if size > len(reused) and connection.options.get_preferred_allocation_available:
            advice = [
                each for each in connection.prefer(free | reused, size, reused) if each in free
            ]
        return set(list(dict.fromkeys([*reused, *advice, *free]))[:size])

    def _register(self, request, context):
        if self.refusals:
            context.abort(*self.refusals.pop(0))
        if any(known.request.endpoint == request.endpoint for known in self._connections):
            context.abort(grpc.StatusCode.UNKNOWN, "that socket is already connected")
        # The real kubelet, too, dials back before it answers.
        connection = Connection(self.folder, request)
        self._connections.append(connection)
        if self.streams_to_forget:
            self.streams_to_forget -= 1
        else:
            connection.watch(on_end=self._ended.put)
            self._current[request.resource_name] = connection
            self._registrations[request.resource_name].put(connection)
        return protocol.Empty()
