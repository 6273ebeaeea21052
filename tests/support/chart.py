"""The chart as helm renders it, with no cluster."""

import json

import yaml

from tests.support.commands import installed, run
from tests.support.paths import CHART


def render(values, release="npu", *options):
    """The manifests, by kind and name."""
    command = [installed("helm"), "template", release, CHART, "--values=-", *options]
    text = run(*command, stdin=json.dumps(values))
    manifests = filter(None, yaml.safe_load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


def pods(manifests):
    """Pods and pod templates, by the name of the pod or its controller."""
    return {
        name: each if kind == "Pod" else each["spec"]["template"]
        for (kind, name), each in manifests.items()
        if kind in ("DaemonSet", "Deployment", "Job", "Pod")
    }


def pod_specs(manifests):
    return {name: pod["spec"] for name, pod in pods(manifests).items()}
