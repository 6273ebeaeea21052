"""What the chart asks of the API server, by that server's own counters, and of Prometheus."""

import json
import os
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.kubectl import Namespace, wait_for
from tests.e2e.release import NAME, Release, samples

MODELS = 100
IDLE_S = 90
SETTLE_S = 5
POLL_S = 2  # A list of all models takes CPU that the daemons need.
RESOURCES = ("npumodels", "npumodelreports")
PORTS = {"exporter": 9836, "serving": 8002, "controller": 8002}


def readings(namespace):
    page, found = namespace.kubectl("get", "--raw", "/metrics"), Counter()
    for each in samples(page, "apiserver_request_total"):
        labels = each.labels
        if labels["resource"] in RESOURCES and labels["verb"] in ("APPLY", "PATCH"):
            what = labels["subresource"] or labels["resource"]
            found[f"writes of {what}"] += each.value
    for metric, unit in (("count", "events"), ("sum", "bytes")):
        for each in samples(page, f"apiserver_watch_events_sizes_{metric}"):
            if (resource := each.labels["resource"]) in RESOURCES:
                found[f"watch {unit} of {resource}"] += each.value
    return found


def open_watches(namespace):
    page, found = namespace.kubectl("get", "--raw", "/metrics"), Counter()
    for each in samples(page, "apiserver_longrunning_requests"):
        if each.labels["verb"] == "WATCH" and each.labels["resource"] in (*RESOURCES, "nodes"):
            found[f"{each.labels['resource']} ({each.labels['scope']})"] += int(each.value)
    return dict(found)


@contextmanager
def counted(namespace, what):
    before, started_s = readings(namespace), time.monotonic()
    yield
    seconds = time.monotonic() - started_s
    time.sleep(SETTLE_S)
    print(f"{what}: {seconds:.0f} s")
    for name, value in sorted((readings(namespace) - before).items()):
        print(f"    {value:12,.0f}  {name}")


def series(release):
    def count(page):
        return sum(len(family.samples) for family in text_string_to_metric_families(page))

    return {name: count(release.pods(name)[0].metrics_page(port)) for name, port in PORTS.items()}


def wait_until_ready(namespace):
    def is_ready(model):
        status = model.get("status", {})
        current = status.get("observedGeneration") == model["metadata"]["generation"]
        return current and status["conditions"][0]["status"] == "True"

    def all_are_ready():
        time.sleep(POLL_S)
        return all(map(is_ready, namespace.get("npumodels")))

    wait_for("every model", all_are_ready)


def main():
    cluster = Namespace(Path(os.environ["KUBECONFIG"]))
    cluster.kubectl("create", "namespace", NAME)
    release = Release(namespace := cluster.other(NAME))
    print("watches without the chart:", open_watches(namespace))
    release.install()
    print("series with no NPUModel:", series(release))

    with counted(namespace, f"declaring {MODELS} models"):
        for number in range(MODELS):
            release.declare(f"model-{number}", source="builtin://digits")
        wait_until_ready(namespace)
    print(f"series with {MODELS}:", series(release))
    print("watches:", open_watches(namespace))
    for resource in RESOURCES:
        path = f"/apis/stream.com/v1alpha1/namespaces/{NAME}/{resource}"
        item = json.loads(namespace.kubectl("get", "--raw", path))["items"][0]
        print(f"one of the {resource}: {len(json.dumps(item, separators=(',', ':'))):,} bytes")

    with counted(namespace, "at rest"):
        time.sleep(IDLE_S)
    with counted(namespace, "editing one model"):
        release.declare("model-0", source="builtin://digits", precision="fp32")
        wait_until_ready(namespace)
    with counted(namespace, "rolling the daemons"):
        namespace.kubectl("rollout", "restart", f"daemonset/{NAME}-serving")
        namespace.kubectl("rollout", "status", f"daemonset/{NAME}-serving")
        wait_until_ready(namespace)


if __name__ == "__main__":
    main()
