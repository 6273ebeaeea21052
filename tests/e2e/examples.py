"""The manifests of deploy/examples, and what their pods do."""

import json
import re

import yaml

from daemonkit.address import Address
from tests.e2e.kubectl import Pod, wait_for
from tests.support.paths import EXAMPLES

RIGHT_ANSWERS = "356 of 360"


def apply_example(namespace, name):
    namespace.kubectl("apply", "--filename", EXAMPLES / f"{name}.yaml")


def start_variant_of_job(namespace, node=None, **container):
    """The example Job's pod by itself, with these fields of its container replaced."""
    job = yaml.safe_load((EXAMPLES / "inference-job.yaml").read_text())
    spec = job["spec"]["template"]["spec"]
    spec["containers"][0] |= container
    if node:
        spec["nodeSelector"] = {"kubernetes.io/hostname": node}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": job["metadata"], "spec": spec})
    return Pod(namespace, namespace.get("pod", job["metadata"]["name"]))


def call_service(namespace, service):
    """A pod that has no card or token, and sends the held-out digits to a Service."""
    address = str(Address(service["spec"]["clusterIP"], 8001))
    # kube-proxy may learn of the Service's pods a moment after they are ready.
    connect = f"import grpc; grpc.channel_ready_future(grpc.insecure_channel({address!r})).result()"
    command = ["sh", "-c", 'python -c "$0" && stc demo --server "$1"', connect, address]
    return start_variant_of_job(namespace, command=command, args=[], resources={})


def npc_clusters_in(log):
    """The ids in the table of `stc smi` that ends the log of `stc demo`."""
    return [int(number) for number in re.findall(r"^\| cluster (\d+)", log, re.MULTILINE)]


def card_of(pod):
    (card,) = json.loads(pod.execute("stc", "smi", "--json"))["cards"]
    return card["card"]


def wait_for_report(drill, start):
    """Wait until the drill's pod prints another line with this start."""

    def count():
        return sum(line.startswith(start) for line in drill.log().splitlines())

    (before,) = wait_for("the drill's log", lambda: [count()])
    wait_for(f"the drill to print {start!r}", lambda: count() > before)


def wait_for_right_answers(drill):
    wait_for_report(drill, "ok: ")
