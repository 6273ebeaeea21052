"""The dashboards and the card alert, on a real Prometheus, exporter and daemon. No cluster is used.

The job is the example's, with fixed targets in the place of discovery. The kubelet's list of pods
and the controller's page are made up.
"""

import os
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge

from daemonkit.address import Address
from daemonkit.metrics_server import metrics_server
from npu.hardware.state.node import create_cards
from serving.digits import HELD_OUT_PATH
from tests.e2e.clients import story
from tests.e2e.kubectl import wait_for
from tests.e2e.prometheus import example_config, process, run_prometheus
from tests.monitoring.queries import Query, queries
from tests.support.audio import encoded, noise, write_whisper
from tests.support.checkpoints import write_checkpoint
from tests.support.daemons import STC, serve, stc
from tests.support.fake_pod_resources import FakePodResources, pod, reply
from tests.support.serving.encoders import write_embedder
from tests.support.serving.pipelines import history, history_config
from tests.support.serving.rig import put_model
from tests.support.serving.text import openai_client

NODE = "node-1"


def controller_registry():
    registry = CollectorRegistry()
    Counter("stc_controller_pod_replacements_total", "", registry=registry)
    for state, counts in {"desired": (1, 1), "ready": (1, 0), "failed": (0, 1)}.items():
        gauge = Gauge(f"stc_controller_model_{state}_nodes", "", ["model"], registry=registry)
        for model, count in zip(("digits", "broken"), counts, strict=True):
            gauge.labels(model).set(count)
    return registry


def discovered(name, url, other_address):
    """A pod as discovery gives it: at another of its ports, which the job must put right."""
    labels = {
        "namespace": "npu",
        "pod_name": name,
        "pod_node_name": NODE,
        "pod_label_app_kubernetes_io_name": "stream-npu",
        "pod_annotation_prometheus_io_scrape": "true",
        "pod_annotation_prometheus_io_port": str(urlsplit(url).port),
    }
    labels = {f"__meta_kubernetes_{key}": value for key, value in labels.items()}
    return {"targets": [other_address], "labels": labels}


def config_for(targets):
    config = example_config()
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    (job,) = config["scrape_configs"]
    del job["kubernetes_sd_configs"]
    job["static_configs"] = targets
    return config


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has seen requests for five models on card 0. Card 1 is lost, and has no holder."""
    folder = tmp_path_factory.mktemp("node")
    environ = {"STC_STATE_DIR": str(folder / "cards")}
    create_cards(folder / "cards", 2)
    kubelet = FakePodResources(folder)
    kubelet.answer = reply(pod("daemon", "stream.com/npu", "card-0"))
    kubelet.start()
    with ExitStack() as stack:
        stack.callback(kubelet.stop)
        flags = ["--port", "0", "--pod-resources-dir", folder, "--kubelet-dir", folder]
        flags += ["--registry-dir", folder]
        exporter = stack.enter_context(process(STC, "exporter", *flags, env=environ))
        writer = write_checkpoint(folder / "writer")
        put_model(folder / "models", "history", history(), config=history_config())
        stateful = "--model-repository", folder / "models"
        tasks = write_embedder(folder / "embedder"), write_whisper(folder / "whisper")
        daemon = stack.enter_context(
            serve("builtin://digits", writer, *tasks, *stateful, **environ)
        )
        client = stack.enter_context(openai_client(daemon))
        controller = stack.enter_context(
            metrics_server(Address("127.0.0.1", 0), controller_registry())
        )
        urls = {
            "exporter": exporter.stdout.readline().split()[1],
            "daemon": daemon.metrics_url,
            "controller": f"http://{controller}/metrics",
        }
        targets = [discovered(name, url, daemon.http_address) for name, url in urls.items()]
        prometheus = stack.enter_context(run_prometheus(folder, config_for(targets)))
        stc("fault", "inject", "lost", "--card", "1", env=os.environ | environ).check_returncode()
        with np.load(HELD_OUT_PATH) as held_out:
            feeds = {"image": held_out["images"][:1]}

        def has_seen_work():
            daemon.infer("digits", feeds)
            story(f"http://{daemon.http_address}", "none", "writer", 8)
            daemon.infer("history", {"id": np.int64([[1]])}, sequence_id=1, sequence_start=True)
            client.embeddings.create(model="embedder", input="a cat")
            client.audio.transcriptions.create(model="whisper", file=encoded(noise(0.1)))
            return now(
                prometheus,
                "sum(rate(stc_npu_cluster_mme_macs_total[1m])) > 0"
                " and min(rate(stc_serving_batch_rows_count[1m])) > 0 and sum(up) == 3"
                " and sum(rate(stc_serving_decoding_host_seconds_count[1m])) > 0"
                " and sum(rate(stc_serving_sequence_host_seconds_count[1m])) > 0",
            )

        wait_for("Prometheus to see the work", has_seen_work)
        yield prometheus


def now(prometheus, expression):
    return prometheus.values(Query("", expression, instant=True), None, time.time())


def shown(prometheus, where, card=0, **filters):
    (query,) = [each for each in queries(NODE, card, **filters) if each.where.endswith(where)]
    return sorted(now(prometheus, query.expression))


def test_every_query_of_every_panel_and_variable_has_data(prometheus):
    every = list(queries(NODE, 0))
    assert len({query.where for query in every}) == len(every)
    assert prometheus.without_data(every, time.time() - 60, time.time()) == []


def test_a_node_that_does_not_exist_has_no_card_data(prometheus):
    of_card = [query for query in queries("nowhere", 0) if query.where.startswith("card / Card")]
    silent = prometheus.without_data(of_card, time.time() - 60, time.time())
    assert len(silent) == len(of_card) > 0


@pytest.mark.parametrize(
    ("where", "values"),
    [
        ("Now / Cards / A", [2]),
        ("Now / Unhealthy cards / A", [1]),
        ("Now / Missing plugins / A", [1]),
        ("Now / Allocation / A", [0.5]),
        ("Each card / B", [0, 1]),
        ("By pod / Held clusters / A", [4]),
        ("By pod / Dead clusters / A", [0]),
        ("Holders / A", [4]),
        ("Now / Errors / A", [0]),
        ("Now / Models served / A", [5]),
        ("Now / Models unavailable / A", [1]),
        ("Batch size / A", [1] * 5),
        ("Overview / Waiting sequences / A", [0]),
        ("Active sequences / A", [1]),
        ("Waiting files / A", [0, 0]),
        ("Prefix cache hits / A", [0]),
        ("Answer length / A", [7.5]),
    ],
)
def test_a_panel_shows_what_is_so(prometheus, where, values):
    assert shown(prometheus, where) == pytest.approx(values)


def test_a_text_task_shows_the_tokens_of_its_inputs(prometheus):
    (inputs,) = shown(prometheus, "Work / Inputs / A", model="embedder")
    (tokens,) = shown(prometheus, "Encoded tokens / A", model="embedder")
    assert tokens > inputs > 0


def test_a_card_that_nobody_holds_says_so(prometheus):
    assert shown(prometheus, "Holders / A", card=1) == [0]


def test_an_idle_model_has_no_errors_and_no_latency(prometheus):
    def of_last_second(where):
        return shown(prometheus, where, model="digits", rate_interval="1500ms")

    wait_for("idleness", lambda: of_last_second("Now / Requests / A") == [0])
    assert wait_for("a ratio", lambda: of_last_second("Rate and errors / Errors / A")) == [0]
    assert of_last_second("Host latency, p99 / A") == of_last_second("Batch size / A") == []


def test_the_card_alert_names_the_lost_card(prometheus):
    def alerts():
        found = prometheus.get("query", query='ALERTS{alertname="NPUCardUnhealthy"}')["result"]
        return [(each["metric"]["node"], each["metric"]["card"]) for each in found]

    assert wait_for("the alert to be pending", alerts) == [(NODE, "1")]
