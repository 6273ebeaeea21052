"""The daemons of two nodes as one service: NPUModels, a drill under load, and what Prometheus sees.

The tests share one release, whose daemons fetch models from a file server on this machine.
"""

import base64
import hashlib
import re
import shlex
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

import httpx
import numpy as np
import pytest
import yaml
from tritonclient.utils import InferenceServerException

from daemonkit.address import Address
from serving.digits import MODEL_PATH
from tests.e2e.clients import (
    CONNECTIONS,
    connect,
    over_many_connections,
    steady_load,
    steady_streams,
    story,
)
from tests.e2e.examples import card_of
from tests.e2e.kubectl import wait_for
from tests.e2e.prometheus import example_config, run_prometheus
from tests.e2e.release import NAME, samples
from tests.monitoring.queries import Query, queries
from tests.support import images, published
from tests.support.checkpoints import write_checkpoint
from tests.support.daemons import scrape, triton_inputs
from tests.support.file_servers import files_of, for_others, https_server, hub_server
from tests.support.onnx_models import TOLERANCE, ModelBuilder, oracle, relative_error
from tests.support.paths import EXAMPLES, REPOSITORY
from tests.support.serving import encoders, pipelines

pytestmark = pytest.mark.model

TOKENS, STORY_TOKENS = 16, 500
FORWARDED = "digits-on-one-node"
CACHE = "/var/lib/stream-npu-cache/private/models"


@pytest.fixture(scope="module")
def files(own_address, tmp_path_factory):
    with for_others(https_server, tmp_path_factory.mktemp("files"), own_address) as server:
        server.files["/models/minilm.onnx"] = published.minilm_path().read_bytes()
        yield server


@pytest.fixture(scope="module")
def hub(own_address, tmp_path_factory):
    """It has tiny models. The language model has a context that takes it a while to fill."""
    folder = tmp_path_factory.mktemp("hub")
    with for_others(hub_server, folder, own_address) as server:
        checkpoint = write_checkpoint(folder / "tiny", max_position_embeddings=2 * STORY_TOKENS)
        files = files_of(checkpoint, "tests/tiny")
        files |= files_of(encoders.write_embedder(folder / "embedder"), "tests/embedder")
        files |= files_of(images.write_classifier(folder / "pets"), "tests/pets")
        server.publish(
            files | {"tests/history/model.onnx": pipelines.history().SerializeToString()}
        )
        yield server


@pytest.fixture(scope="module")
def service(any_release, files, hub):
    """The release, serving MiniLM on every node and the digits on the first."""
    sources = ["builtin://", f"{files.url}/models", "hf://tests"]
    values = {
        "npuModels": {"allowedSources": sources, "certificateAuthority": files.authority},
        "controller": {"replaceAfterSeconds": 3},
        "serving": {"extraEnv": [{"name": "HF_ENDPOINT", "value": hub.url}]},
        "monitoring": {"vllmMetrics": True},
    }
    any_release.uninstall()
    any_release.install(values)
    only_first = {"kubernetes.io/hostname": any_release.nodes()[0].name}
    any_release.declare("minilm", **minilm_spec(files, precision="fp16"))
    any_release.declare(FORWARDED, source="builtin://digits", nodeSelector=only_first)
    yield any_release
    any_release.namespace.kubectl("delete", "npumodels", "--all")
    any_release.uninstall()


def minilm_spec(files, **changes):
    """The example's, from the file server."""
    example = yaml.safe_load((EXAMPLES / "npumodel-minilm.yaml").read_text())["spec"]
    shapes = {name: [1, TOKENS] for name in example["warmupShapes"][0]}
    digest = hashlib.sha256(files.files["/models/minilm.onnx"]).hexdigest()
    source = f"{files.url}/models/minilm.onnx"
    return example | {"source": source, "sha256": digest, "warmupShapes": [shapes]} | changes


@pytest.fixture(scope="module")
def sentences():
    """Inputs, each with ONNX Runtime's embeddings."""
    batches = [published.minilm_inputs([each], TOKENS) for each in published.SENTENCES]
    return [(feeds, oracle(published.minilm_path(), feeds)[0]) for feeds in batches]


def check(model, answer, expected):
    """MiniLM is declared in FP16, and the digits have the default precision."""
    assert relative_error(answer, expected) < TOLERANCE["fp16" if model == "minilm" else "fp32"]


def worst_error(release, model, case):
    feeds, expected = case
    answers = over_many_connections(release.address(), release.token(), model, feeds)
    return max(relative_error(answer, expected) for answer in answers)


def answered(pod, model, metric="stc_serving_requests_total"):
    wanted = {"model": model, "outcome": "ok"}.items()
    found = samples(pod.metrics_page(8002), metric)
    return sum(each.value for each in found if wanted <= each.labels.items())


def test_both_nodes_get_right_embeddings_from_both_daemons(service, on_node, sentences, tmp_path):
    service.wait_for_model("minilm")
    table = service.namespace.kubectl("get", "npumodel", "minilm").splitlines()
    assert [row.split()[:4] for row in table] == [
        ["NAME", "READY", "DESIRED", "REASON"],
        ["minilm", "2", "2", "Ready"],
    ]
    feeds, expected = sentences[0]
    inputs, output = tmp_path / "inputs.npz", tmp_path / "answers.npy"
    np.savez(inputs, **feeds)
    client = [sys.executable, "-m", "tests.e2e.clients"]
    client += [service.address(), service.token(), "minilm"]
    daemons = service.pods("serving")
    for node in service.nodes():
        before = [answered(pod, "minilm") for pod in daemons]
        on_node(node, shlex.join(map(str, ["env", "-C", REPOSITORY, *client, inputs, output])))
        for answer in np.load(output):
            check("minilm", answer, expected)
        counts = [answered(pod, "minilm") - old for pod, old in zip(daemons, before, strict=True)]
        assert sum(counts) == CONNECTIONS
        assert min(counts) > 0


def test_a_model_that_one_node_holds_answers_through_the_other(service, digits):
    service.wait_for_model(FORWARDED)
    holder, other = (node.pod("serving") for node in service.nodes())
    assert worst_error(service, FORWARDED, digits[0]) < TOLERANCE["fp32"]
    assert (answered(holder, FORWARDED), answered(other, FORWARDED)) == (CONNECTIONS, 0)
    assert answered(other, FORWARDED, "stc_serving_forwarded_requests_total") > 0


def test_a_broken_model_shows_its_reason_and_harms_no_other(service, files, sentences):
    m = ModelBuilder()
    unknown = m.build(m.Frobnicate(m.input("x", [1])))
    files.files["/models/unknown.onnx"] = unknown.SerializeToString()
    files.files["/models/moved.onnx"] = lambda call: call.answer(302, Location="/private.onnx")
    files.files["/private.onnx"] = MODEL_PATH.read_bytes()
    broken = {
        "operator": ({"source": f"{files.url}/models/unknown.onnx"}, "Frobnicate"),
        "missing": ({"source": f"{files.url}/models/missing.onnx"}, "404"),
        "checksum": ({"source": "builtin://digits", "sha256": "0" * 64}, "sha256"),
        "forbidden": ({"source": f"{files.url}/private.onnx"}, "allow"),
        "redirected": ({"source": f"{files.url}/models/moved.onnx"}, "allow"),
    }
    service.wait_for_model("minilm")
    for name, (spec, _) in broken.items():
        service.declare(name, **spec)

    def row(name):
        return service.namespace.kubectl("get", "npumodel", name, "--no-headers")

    for name, (_, reason) in broken.items():
        wait_for(f"{name} to fail", lambda name=name: "LoadFailed" in row(name))
        assert row(name).split()[1:3] == ["0", "2"]
        assert reason in row(name).partition("node-")[2]
    describe = partial(service.namespace.kubectl, "describe", "npumodel", "operator")
    wait_for("its Event", lambda: re.search(r"Warning +LoadFailed .*Frobnicate", describe()))
    with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        worst_error(service, "operator", sentences[0])
    assert row("minilm").split()[1:4] == ["2", "2", "Ready"]
    assert all(pod.is_ready() for pod in service.pods("serving"))
    assert worst_error(service, "minilm", sentences[1]) < TOLERANCE["fp16"]
    service.namespace.kubectl("delete", "npumodel", *broken)


@pytest.fixture
def prometheus(cluster, tmp_path):
    """As the example's comment says to set it up."""
    kubeconfig = cluster.kubectl("config", "view", "--flatten", "--minify")
    (tmp_path / "kubeconfig").write_text(kubeconfig)
    with run_prometheus(tmp_path, example_config()) as started:
        yield started


def test_a_language_model_streams_through_both_daemons_and_a_fault(service, prometheus):
    def total(expression):
        return sum(prometheus.values(Query("", expression, instant=True), None, time.time()))

    node, other = service.nodes()
    example = yaml.safe_load((EXAMPLES / "npumodel-smollm.yaml").read_text())["spec"]
    spec = example | {"source": "hf://tests/tiny"}
    service.declare("writer", **spec, nodeSelector={"kubernetes.io/hostname": node.name})
    service.declare("vast", **spec | {"kvCacheTokens": 10**7})
    service.wait_for_model("writer")
    row = partial(service.namespace.kubectl, "get", "npumodel", "vast", "--no-headers")
    wait_for("its cache to be refused", lambda: re.search("LoadFailed.*for a KV cache", row()))

    cluster_ip = service.namespace.get("service", f"{NAME}-serving")["spec"]["clusterIP"]
    hosts = cluster_ip, other.pod("serving").status()["podIP"]
    urls = [f"http://{Address(host, 8000)}" for host in hosts]
    stories = [partial(story, url, service.token(), "writer", STORY_TOKENS) for url in urls]
    card, started_s = card_of(node.pod("serving")), time.time()

    def has_failed_over():
        """The daemon writes faster than its callers read, so a fault may find it idle."""
        node.stc("smi", "-r", "-i", card)
        node.stc("fault", "inject", "ecc-uncorrectable", "--cluster", 4 * card)
        stories[0]()
        page = node.pod("serving").metrics_page(8002)
        return any(each.value for each in samples(page, "stc_serving_failovers_total"))

    try:
        with steady_streams(stories, expected=stories[0]()):
            wait_for("a failover", has_failed_over)
            wait_for("a rate", lambda: total("rate(vllm:request_success_total[1m])"))
    finally:
        node.stc("smi", "-r", "-i", card)
    tokens = "stc_serving_kv_cache_blocks * 32"
    wait_for("all four caches to be in use", lambda: total(tokens) == 4 * spec["kvCacheTokens"])
    assert answered(other.pod("serving"), "writer", "stc_serving_forwarded_requests_total") > 0
    panels = [each for each in queries(node.name, card) if each.where.startswith("generation")]
    assert prometheus.without_data(panels, started_s, time.time()) == []
    picker_page = scrape(f"http://{Address(node.pod('serving').status()['podIP'], 8000)}/metrics")
    assert samples(picker_page, "vllm:kv_cache_usage_perc")
    service.namespace.kubectl("delete", "npumodel", "writer", "vast")


def test_text_an_image_and_a_sequence_go_through_both_daemons(service):
    example = yaml.safe_load((EXAMPLES / "npumodel-embeddings.yaml").read_text())["spec"]
    only_first = {"kubernetes.io/hostname": service.nodes()[0].name}
    embedder = example | {"source": "hf://tests/embedder", "maxLength": 8}
    state = {"input_name": "before", "output_name": "after", "data_type": "TYPE_FP32", "dims": [2]}
    batching = {"max_sequence_idle_microseconds": 10**9, "state": [state]}
    stateful = {"max_batch_size": 8, "sequence_batching": batching}
    names = (
        service.declare("embedder", **embedder, nodeSelector=only_first),
        service.declare("pets", source="hf://tests/pets", nodeSelector=only_first),
        service.declare(
            "history", source="hf://tests/history", config=stateful, nodeSelector=only_first
        ),
    )
    service.wait_for_model(*names)

    headers, texts = {"authorization": f"Bearer {service.token()}"}, ["", "a rather long text"]
    hosts = [node.pod("serving").status()["podIP"] for node in service.nodes()]
    picture = images.saved(images.picture(), "JPEG")
    for host in hosts:
        url = f"http://{Address(host, 8000)}"
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
            body = {"model": "embedder", "input": texts}
            assert "limit of 8 tokens" in client.post("/v1/embeddings", json=body).text
            data = client.post("/v1/embeddings", json=body | {"truncate": True}).json()["data"]
            expected = encoders.embeddings_of(texts, most=8)
            np.testing.assert_allclose([x["embedding"] for x in data], expected, atol=1e-5)
            body = {"model": "pets", "input": base64.b64encode(picture).decode()}
            (found,) = client.post("/classify", json=body).json()["data"]
            np.testing.assert_allclose(found["probs"], images.probabilities_of(picture), atol=1e-4)

    for sequence, host in enumerate(hosts, 1):
        ids, options = [3, sequence, 4], {"sequence_id": sequence, "headers": headers}
        with connect(str(Address(host, 8001))) as client:
            for number, each in enumerate(ids):
                inputs = triton_inputs({"id": np.int64([[each]])})
                result = client.infer(
                    "history",
                    inputs,
                    sequence_start=not number,
                    sequence_end=number == 2,
                    **options,
                )
        np.testing.assert_array_equal(result.as_numpy("y"), pipelines.after(ids))
    service.namespace.kubectl("delete", "npumodel", *names)


@pytest.mark.long
def test_a_drill_under_load_loses_nothing_and_shows_in_prometheus(
    service, files, sentences, digits, prometheus, restart_api_server, stopwatch
):
    service.wait_for_model("minilm", FORWARDED)
    started_s = time.time()
    node = service.nodes()[-1]
    card = card_of(node.pod("serving"))

    def card_alerts():
        return [(each["node"], int(each["card"])) for each in prometheus.firing("NPUCardUnhealthy")]

    def has_new_daemon(old):
        return (pod := node.pod("serving")) and pod.name not in old and pod.is_ready()

    work = [("minilm", sentences)] * 3 + [(FORWARDED, digits)] * 3
    with steady_load(service.address(), service.token(), work, check) as load:
        assert worst_error(service, "minilm", sentences[0]) > TOLERANCE["fp32"]
        with stopwatch("from an edit of MiniLM's NPUModel until it is Ready"):
            service.declare("minilm", **minilm_spec(files, precision="fp32"))
            service.wait_for_model("minilm")
        assert worst_error(service, "minilm", sentences[0]) < TOLERANCE["fp32"]
        load.wait_for_answers()
        assert not load.retries
        assert not card_alerts()

        try:
            old = {pod.name for pod in service.pods("serving")}
            with stopwatch("from the death of a daemon's card until it is ready on a spare"):
                node.stc("fault", "inject", "lost", "--card", card)
                wait_for("a new daemon", lambda: has_new_daemon(old))
                service.wait_for_model("minilm", FORWARDED)
                load.wait_for_answers()
            assert card_of(node.pod("serving")) == 1 - card
            assert wait_for("the card's alert", card_alerts) == [(node.name, card)]
        finally:
            node.stc("smi", "-r", "-i", card)

        retries, daemons = load.retries.total(), service.pods("serving")
        containers = [pod.container_id() for pod in daemons]
        with stopwatch("from killing the API server until a new NPUModel is Ready"):
            restart_api_server()
            load.wait_for_answers()
            wait_for("the API server", lambda: service.declare("late", source="builtin://digits"))
            service.wait_for_model("late")
        load.wait_for_answers()
        assert load.retries.total() == retries
        assert [pod.container_id() for pod in daemons] == containers
        wait_for("the alert to clear", lambda: not card_alerts())

        unused = "generation", "tasks", "serving / Sequences"
        every = [x for x in queries(node.name, 1 - card) if not x.where.startswith(unused)]
        assert prometheus.without_data(every, started_s, time.time()) == []


@pytest.fixture
def queue_of_jobs(service, tenants):
    """Pods hold every whole card that the daemons leave, and more are Pending."""
    job = yaml.safe_load((EXAMPLES / "inference-job.yaml").read_text())
    job["spec"] |= {"parallelism": 6, "backoffLimit": 100}
    pod = job["spec"]["template"]["spec"]
    pod["terminationGracePeriodSeconds"] = 1
    pod["containers"][0] |= {"command": ["sleep", "infinity"], "args": []}
    tenants.apply(job)

    def is_full():
        phases = Counter(each["status"]["phase"] for each in tenants.get("pods"))
        return (phases["Running"], phases["Pending"]) == (2, 4)

    wait_for("the Job to take every free card", is_full)


@contextmanager
def source_down(files):
    served = files.files
    files.files = dict.fromkeys(served, lambda call: call.answer(503))
    try:
        yield
    finally:
        files.files = served


@pytest.mark.long
def test_an_upgrade_loses_nothing_with_the_source_down_and_halts_with_no_cache_either(
    service, files, sentences, digits, queue_of_jobs, on_node, stopwatch
):
    def upgrade(revision):
        service.upgrade({"serving": {"podAnnotations": {"revision": revision}}})

    def daemons_of(revision):
        wanted, pods = ("revision", revision), service.pods("serving")
        return [x for x in pods if wanted in x.manifest["metadata"]["annotations"].items()]

    def failed_nodes():
        failures = service.namespace.get("npumodel", "minilm")["status"]["failures"]
        return [each["node"] for each in failures if each["reason"] == "LoadFailed"]

    service.declare("never", source=f"{files.url}/models/never.onnx")
    service.wait_for_model("minilm", FORWARDED)
    token = service.token()
    work = [("minilm", sentences)] * 3 + [(FORWARDED, digits)] * 3
    with steady_load(service.address(), token, work, check) as load:
        with source_down(files):
            with stopwatch("from `helm upgrade` with the source down until both daemons are ready"):
                upgrade("cached")
                service.wait_until_ready()
            service.wait_for_model("minilm", FORWARDED)
            assert len(daemons_of("cached")) == 2
            load.wait_for_answers()
            assert not load.retries

            for node in service.nodes():
                on_node(node, f"find {CACHE} -mindepth 1 -delete")
            upgrade("uncached")
            (failed,) = wait_for("a new daemon to fail", failed_nodes)
            # These take longer than a ready daemon does to let the rollout go on.
            answers = load.answers.total()
            wait_for("many more answers", lambda: load.answers.total() > answers + 600)
            (new,), (old,) = daemons_of("uncached"), daemons_of("cached")
            assert (new.node, new.is_ready(), old.is_ready()) == (failed, False, True)
            assert "deletionTimestamp" not in old.manifest["metadata"]
        service.wait_until_ready()
        load.wait_for_answers()
        assert not load.retries
    service.namespace.kubectl("delete", "npumodel", "never")
    assert service.token() == token


def test_a_deleted_model_is_unloaded(service, digits):
    service.declare("brief", source="builtin://digits")
    service.wait_for_model("brief")
    assert worst_error(service, "brief", digits[0]) < TOLERANCE["fp32"]
    service.namespace.kubectl("delete", "npumodel", "brief")
    for pod in service.pods("serving"):
        wait_for("it to go", lambda pod=pod: '"brief"' not in pod.metrics_page(8002))
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        worst_error(service, "brief", digits[0])


def test_models_are_loaded_and_forwarded_without_the_controller(service, digits):
    def scale(replicas):
        service.namespace.kubectl("scale", f"deploy/{NAME}-controller", f"--replicas={replicas}")

    scale(0)
    wait_for("the controller to go", lambda: not service.pods("controller"))
    node = service.nodes()[-1]
    selector = {"kubernetes.io/hostname": node.name}
    service.declare("unwatched", source="builtin://digits", nodeSelector=selector)
    reports = ("npumodelreports", "--selector=models.stream.com/unwatched")
    wait_for("the daemon's report", lambda: service.namespace.get(*reports))
    assert worst_error(service, "unwatched", digits[0]) < TOLERANCE["fp32"]
    assert "status" not in service.namespace.get("npumodel", "unwatched")
    scale(1)
    service.wait_for_model("unwatched")
