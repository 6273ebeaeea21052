"""The chart, installed, and what it makes of each node."""

import base64
import re
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from daemonkit.address import Address
from tests.e2e.kubectl import TIMEOUT_S, Namespace, wait_for
from tests.support.paths import CHART

NAME = "stream-npu-test"

# What the default values give each node.
CLUSTER_CARD, SHARED_CARD = 2, 3
ALL_DEVICES = {"npu": 2, "npu-cluster": 4, "npu-shared": 4}


def for_our_release(text):
    text = re.sub(r"\bnpu(?=-serving| helm/)", NAME, text)
    return text.replace("-n stream-npu", f"-n {NAME}")


def samples(page, name):
    families = text_string_to_metric_families(page)
    return [sample for family in families for sample in family.samples if sample.name == name]


def under_prefix(mapping, prefix):
    parts = {tuple(key.split("/")): value for key, value in mapping.items()}
    return {key[1]: value for key, value in parts.items() if key[0] == prefix}


@dataclass(frozen=True)
class Release:
    namespace: Namespace

    def is_installed(self):
        return NAME in self.helm("list", "--short").split()

    def install(self, values=None):
        self.helm("install", NAME, CHART, values=values)
        self.wait_until_ready()

    def upgrade(self, values):
        """Change these values, and keep the others."""
        self.helm("upgrade", NAME, CHART, "--reset-then-reuse-values", values=values)

    def uninstall(self):
        self.helm("uninstall", NAME, "--ignore-not-found", f"--timeout={TIMEOUT_S}s")
        wait_for("the chart's pods to go", lambda: not self.namespace.get("pods"))

    def helm(self, *arguments, values=None):
        return self.namespace.helm(*arguments, values=values)

    def wait_until_ready(self):
        """`helm --wait` is content with fewer pods."""

        def rolled_out():
            sets = self.namespace.get("daemonsets")
            statuses = [each["status"] for each in sets]
            observed = [each.get("observedGeneration") for each in statuses]
            if observed != [each["metadata"]["generation"] for each in sets]:
                return False
            counts = ("desiredNumberScheduled", "updatedNumberScheduled", "numberReady")
            seen = {status.get(count, 0) for status in statuses for count in counts}
            return len(seen) == 1 and seen != {0}

        wait_for("every DaemonSet to be ready on every node", rolled_out)

    def address(self):
        """The Service's, for gRPC."""
        host = self.namespace.get("service", f"{NAME}-serving")["spec"]["clusterIP"]
        return str(Address(host, 8001))

    def token(self):
        secret = self.namespace.get("secret", f"{NAME}-serving-tokens")
        return base64.b64decode(secret["data"]["tokens"]).decode()

    def declare(self, name, **spec):
        kind = {"apiVersion": "stream.com/v1alpha1", "kind": "NPUModel"}
        self.namespace.apply(kind | {"metadata": {"name": name}, "spec": spec})
        return name

    def wait_for_model(self, *names):
        options = ("--for=condition=Ready", f"--timeout={TIMEOUT_S}s")
        self.namespace.kubectl("wait", *options, "npumodel", *names)

    def pods(self, component):
        return self.namespace.pods(f"app.kubernetes.io/component={component}")

    def nodes(self):
        return [Node(self, name) for name in sorted(pod.node for pod in self.pods("plugin"))]


@dataclass(frozen=True)
class Node:
    release: Release
    name: str

    def pod(self, component):
        return next((pod for pod in self.release.pods(component) if pod.node == self.name), None)

    def stc(self, *arguments):
        return self.pod("plugin").execute("stc", *arguments)

    def labels(self, prefix="stream.com"):
        return under_prefix(self._manifest()["metadata"]["labels"], prefix)

    def devices(self, field="allocatable"):
        counts = under_prefix(self._manifest()["status"][field], "stream.com")
        return {resource: int(count) for resource, count in counts.items()}

    def wait_for_devices(self, counts):
        wait_for(f"{self.name} to offer {counts}", lambda: self.devices() == counts)

    def events(self):
        selector = f"--field-selector=involvedObject.name={self.name}"
        events = self.release.namespace.other("default").get("events", selector)
        return {event["metadata"]["name"]: event["reason"] for event in events}

    def registrations(self):
        """For each resource, a value that changes when it is registered with the kubelet again."""
        path = f"/api/v1/nodes/{self.name}/proxy/metrics"
        page = self.release.namespace.kubectl("get", "--raw", path)
        (started,) = samples(page, "process_start_time_seconds")
        counts = samples(page, "kubelet_device_plugin_registration_total")
        by_name = {each.labels["resource_name"]: (started.value, each.value) for each in counts}
        return under_prefix(by_name, "stream.com")

    def _manifest(self):
        return self.release.namespace.get("node", self.name)
