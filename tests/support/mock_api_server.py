"""A mock of the Kubernetes API server on loopback: nodes' labels, pods and events."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

_MERGE_PATCHES = {"application/merge-patch+json", "application/strategic-merge-patch+json"}


class MockApiServer(ThreadingHTTPServer):
    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.labels = {}  # by node
        self.pods = {}  # by (namespace, name)
        self.events = []
        self.requests = []  # (method, path)
        self.failures = {}  # The status to answer with, by method or by path.
        self.throttled = set()  # The next request for each of these paths is told to come again.
        self.answering = threading.Event()
        self.answering.set()
        self.environ = {"KUBECONFIG": str(kubeconfig)}
        server = {"server": f"http://127.0.0.1:{self.server_port}"}
        settings = {
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "clusters": [{"name": "mock", "cluster": server}],
        }
        kubeconfig.write_text(json.dumps(settings))

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        api, url = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        failure = api.failures.get(self.command) or api.failures.get(url.path)
        api.requests.append((self.command, url.path))
        api.answering.wait()
        if url.path in api.throttled:
            api.throttled.remove(url.path)
            failure = 429
        status, answer = (failure, {}) if failure else self._route(url, body)
        self.send_response(status)
        if status == 429:
            self.send_header("retry-after", "0")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_DELETE = do_GET = do_PATCH = do_POST = _handle  # noqa: N815

    def _route(self, url, body):
        match self.command, url.path.removeprefix("/api/v1/").split("/"):
            case "GET", ["nodes"]:
                return 200, self._page(int(parse_qs(url.query).get("continue", [0])[0]))
            case "PATCH", ["nodes", node] if node in self.server.labels:
                if self.headers["Content-Type"] not in _MERGE_PATCHES:
                    return 415, {}
                merged = self.server.labels[node] | body["metadata"]["labels"]
                self.server.labels[node] = {k: v for k, v in merged.items() if v is not None}
                return 200, {}
            case "GET", ["namespaces", space, "pods", name] if (space, name) in self.server.pods:
                return 200, self.server.pods[space, name]
            case "DELETE", ["namespaces", space, "pods", name] if (space, name) in self.server.pods:
                if body["preconditions"]["uid"] != self.server.pods[space, name]["metadata"]["uid"]:
                    return 409, {}
                return 200, self.server.pods.pop((space, name))
            case "POST", ["namespaces", space, "events"]:
                if space != body["involvedObject"].get("namespace", "default"):
                    return 422, {}
                self.server.events.append(body)
                return 201, body
        return 404, {}

    def _page(self, index):
        """One node a page: a server may always give fewer than it was asked for."""
        nodes = list(self.server.labels.items())
        name, labels = nodes[index]
        more = {"continue": str(index + 1)} if index + 1 < len(nodes) else {}
        return {
            "items": [{"metadata": {"name": name} | ({"labels": labels} if labels else {})}],
            "metadata": {"resourceVersion": "1"} | more,
        }

    def log_message(self, *arguments):
        """Keep the tests' output clean."""
