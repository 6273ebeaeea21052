"""A real etcd and API server on loopback. With no kubelet, the tests make nodes and pods."""

import copy
import json
import os
import socket
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError

from tests.support.commands import installed
from tests.support.daemons import wait_until
from tests.support.paths import CHART

MODELS = "/apis/stream.com/v1alpha1/namespaces/default/npumodels"
REPORTS = "/apis/stream.com/v1alpha1/namespaces/default/npumodelreports"
PODS = "/api/v1/namespaces/default/pods"
NODES = "/api/v1/nodes"
_ADMIN_TOKEN = "admin-of-this-test"


class RefusedError(Exception):
    pass


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class ControlPlane:
    def __init__(self, folder, options=""):
        self.options = options  # More flags for the API server's next start.
        self.folder, self._processes, self._token = folder, {}, _ADMIN_TOKEN
        self._port, self._etcd_port, self._peer_port = _free_ports(3)
        self.url = f"https://127.0.0.1:{self._port}"
        certify = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -out api.crt -keyout api.key "
            "-addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
        (folder / "tokens.csv").write_text(f"{_ADMIN_TOKEN},admin,admin,system:masters\n")
        tls = ssl.create_default_context(cafile=folder / "api.crt")
        handlers = (urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
        self._opener = urllib.request.build_opener(*handlers)
        self.admin = self._kubeconfig("admin", _ADMIN_TOKEN)

    def start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{x}" for x in (self._etcd_port, self._peer_port))
        self._start(
            "etcd",
            f"--unsafe-no-fsync --listen-client-urls={clients} --advertise-client-urls={clients} "
            f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} "
            f"--initial-cluster=default={peers}",
        )

    def start_api_server(self):
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port} --secure-port={self._port} "
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            "--endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 "
            "--tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv "
            "--authorization-mode=RBAC --service-account-issuer=https://kubernetes.default.svc "
            "--service-account-key-file=api.key --service-account-signing-key-file=api.key "
            f"--disable-admission-plugins=ServiceAccount {self.options}",
        )
        wait_until(lambda: self.answers("/readyz") and self.answers("/api/v1/namespaces/default"))

    def kill(self, name):
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    def answers(self, path):
        try:
            self._send("GET", path)
        except (OSError, RefusedError):
            return False
        return True

    def get(self, path):
        return json.loads(self._send("GET", path))

    def create(self, path, manifest):
        return json.loads(self._send("POST", path, manifest))

    def patch(self, path, patch):
        self._send("PATCH", path, patch, "application/merge-patch+json")

    def delete(self, path):
        self._send("DELETE", path, {"gracePeriodSeconds": 0})

    def run(self, name, *arguments):
        """kubectl or helm."""
        environment = os.environ | self.admin | {"KUBECACHEDIR": str(self.folder / "cache")}
        command = [installed(name), *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def install_chart(self):
        result = self.run("helm", "install", "npu", CHART)
        assert result.returncode == 0, result.stderr
        wait_until(lambda: self.answers(MODELS) and self.answers(REPORTS))

    def token_of(self, account, pod=None):
        """With a pod, it is the token that the kubelet would give that pod."""
        path = f"/api/v1/namespaces/default/serviceaccounts/{account}/token"
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}} if pod else {}
        return self.create(path, {"spec": bound})["status"]["token"]

    def environment_of(self, account, pod=None):
        """Variables that give a process no more rights than the chart gives that account."""
        return self._kubeconfig(pod or account, self.token_of(account, pod))

    def acting_as(self, account, pod=None):
        """A view of the same server whose requests have that account's token."""
        view = copy.copy(self)
        view._token = self.token_of(account, pod)
        return view

    def _kubeconfig(self, name, token):
        server = {"server": self.url, "certificate-authority": str(self.folder / "api.crt")}
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return {"KUBECONFIG": str(path), "KUBERNETES_SERVICE_HOST": "", "no_proxy": "127.0.0.1"}

    def _start(self, name, options):
        with (self.folder / f"{name}.log").open("a") as log:
            command = [installed(name), *options.split()]
            self._processes[name] = subprocess.Popen(command, cwd=self.folder, stderr=log)

    def _send(self, method, path, body=None, content_type="application/json"):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=30) as answer:
                return answer.read()
        except HTTPError as error:
            with error:
                raise RefusedError(error.read().decode()) from None


@contextmanager
def control_plane(folder, options=""):
    plane = ControlPlane(folder, options)
    try:
        plane.start_etcd()
        plane.start_api_server()
        yield plane
    finally:
        plane.kill("kube-apiserver")
        plane.kill("etcd")
