"""A fake kubelet on a real Unix socket, with the habits of the real one that matter to a plugin."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from deviceplugin import protocol

PATIENCE_S = 60


class Connection:
    """The kubelet's side of one registration."""

    def __init__(self, folder, request):
        self.request = request
        self.socket = folder / request.endpoint
        self._channel = grpc.insecure_channel(protocol.address(self.socket))
        self._listings = queue.Queue()
        self._stream = None

    def call(self, method, request, response_type):
        stub = self._channel.unary_unary(
            f"/v1beta1.DevicePlugin/{method}",
            type(request).SerializeToString,
            response_type.FromString,
        )
        return stub(request, timeout=PATIENCE_S)

    def watch(self):
        """Open the device stream. It is never opened again."""
        stub = self._channel.unary_stream(
            "/v1beta1.DevicePlugin/ListAndWatch",
            response_deserializer=protocol.ListAndWatchResponse.FromString,
        )
        self._stream = stub(b"")
        threading.Thread(target=self._receive, daemon=True).start()

    def next_listing(self):
        """The next message as {id: health}, or None once the stream has ended."""
        return self._listings.get(timeout=PATIENCE_S)

    def allocate(self, *containers):
        """Each argument is the list of device ids of one container."""
        request = protocol.AllocateRequest(
            container_requests=[{"devices_ids": ids} for ids in containers]
        )
        return self.call("Allocate", request, protocol.AllocateResponse).container_responses

    def end_stream(self):
        self._stream.cancel()

    def close(self):
        self._channel.close()

    def _receive(self):
        with suppress(grpc.RpcError):
            for listing in self._stream:
                self._listings.put({device.ID: device.health for device in listing.devices})
        self._listings.put(None)


class FakeKubelet:
    def __init__(self, folder):
        self.folder = folder
        self.refusals = []  # (status code, message) for the next calls of Register
        self._registrations = queue.Queue()
        self._connections = []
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
        self._server.add_insecure_port(protocol.address(self.folder / "kubelet.sock"))
        self._server.start()

    def stop(self):
        if self._server:
            self._server.stop(grace=PATIENCE_S).wait()
        while self._connections:
            self._connections.pop().close()

    def next_registration(self):
        return self._registrations.get(timeout=PATIENCE_S)

    def _register(self, request, context):
        if self.refusals:
            context.abort(*self.refusals.pop(0))
        if any(known.request.endpoint == request.endpoint for known in self._connections):
            context.abort(grpc.StatusCode.UNKNOWN, "that socket is already connected")
        connection = Connection(self.folder, request)
        self._connections.append(connection)
        # The real kubelet, too, dials back before it answers.
        connection.call("GetDevicePluginOptions", protocol.Empty(), protocol.DevicePluginOptions)
        connection.watch()
        self._registrations.put(connection)
        return protocol.Empty()
