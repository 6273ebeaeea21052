"""A Kubernetes cluster as its users reach it: through kubectl and helm."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from tests.support.commands import CommandError, run

TIMEOUT_S = 180


def wait_for(what, condition):
    """The condition's first true value. A command may fail meanwhile, as when a kubelet is down."""
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            if last := condition():
                return last
        except CommandError as error:
            last = error
        assert time.monotonic() < deadline, f"timed out waiting for {what}; last got: {last}"
        time.sleep(0.2)


@dataclass(frozen=True)
class Namespace:
    kubeconfig: Path
    name: str = "default"

    def other(self, name):
        return replace(self, name=name)

    def kubectl(self, *arguments, stdin=""):
        return run("kubectl", *self._options(), *arguments, stdin=stdin)

    def helm(self, *arguments, values=None, program="helm"):
        from_stdin = ("--values", "-") if values else ()
        return run(program, *self._options(), *arguments, *from_stdin, stdin=json.dumps(values))

    def get(self, *arguments):
        """One object, or a list of them."""
        found = json.loads(self.kubectl("get", *arguments, "--output=json"))
        return found.get("items", found)

    def apply(self, manifest):
        self.kubectl("apply", "--filename=-", stdin=yaml.safe_dump(manifest))

    def pods(self, selector):
        return [Pod(self, each) for each in self.get("pods", "--selector", selector)]

    def describe_pods(self):
        parts = [self.kubectl("get", "pods", "--output=wide")]
        for pod in self.get("pods"):
            with suppress(CommandError):  # It has not started.
                parts.append(self.kubectl("logs", pod["metadata"]["name"], "--prefix", "--tail=15"))
        warnings = "--field-selector=type=Warning,reason!=MissingClusterDNS"
        return "".join([*parts, self.kubectl("get", "events", warnings)])

    def _options(self):
        return "--kubeconfig", self.kubeconfig, "--namespace", self.name


class Pod:
    """A pod with one container."""

    def __init__(self, namespace, manifest):
        self.namespace = namespace
        self.manifest = manifest
        self.name = manifest["metadata"]["name"]
        self.node = manifest["spec"].get("nodeName")

    def status(self):
        return self.namespace.get("pod", self.name)["status"]

    def condition(self, kind):
        conditions = self.status().get("conditions", [])
        return next((each for each in conditions if each["type"] == kind), {})

    def is_ready(self):
        return self.condition("Ready").get("status") == "True"

    def container_id(self):
        """It changes when the container is restarted."""
        return self.status()["containerStatuses"][0]["containerID"].partition("://")[2]

    def log(self):
        return self.namespace.kubectl("logs", self.name)

    def final_log(self, phase):
        wait_for(f"{self.name} to end", lambda: self.status()["phase"] in ("Succeeded", "Failed"))
        assert self.status()["phase"] == phase, self.log()
        return self.log()

    def execute(self, *command):
        return self.namespace.kubectl("exec", self.name, "--", *command)

    def credentials(self, folder):
        """The pod's namespace, as reached with the token that the kubelet gave the pod."""
        config = yaml.safe_load(self.namespace.kubectl("config", "view", "--flatten", "--minify"))
        token = self.execute("cat", "/var/run/secrets/kubernetes.io/serviceaccount/token")
        config["users"][0]["user"] = {"token": token}
        (path := folder / self.name).write_text(yaml.safe_dump(config))
        return Namespace(path, self.namespace.name)

    def metrics_page(self, port):
        pod = f"/api/v1/namespaces/{self.namespace.name}/pods/{self.name}"
        return self.namespace.kubectl("get", "--raw", f"{pod}:{port}/proxy/metrics")
