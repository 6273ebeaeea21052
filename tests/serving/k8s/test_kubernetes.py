"""Two daemons and the controller, with the chart's roles, against a real API server."""

import asyncio
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import distribution

import httpx
import numpy as np
import onnxruntime
import pytest
import yaml
from kubernetes.aio.config import kube_config
from prometheus_client import CollectorRegistry
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import InferenceServerException

import npu
from daemonkit.k8s import connected
from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.spec import STCP920
from npu.hardware.state.node import create_cards
from npu.sources.policy import SourcePolicy
from serving.app import run_daemon
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.informer import Informer
from serving.k8s.npu_model import NpuModel
from serving.models.model_control import ControlSettings
from serving.security.source_credentials import SourceCredentials
from serving.settings import Settings
from tests.support import audio, images
from tests.support.control_plane import (
    MODELS,
    NODES,
    PODS,
    REPORTS,
    ControlPlane,
    RefusedError,
    control_plane,
)
from tests.support.daemons import STC, serve, wait_until
from tests.support.file_servers import https_server
from tests.support.onnx_models import assert_close, normal, oracle
from tests.support.paths import EXAMPLES, REPOSITORY
from tests.support.serving import models
from tests.support.small_ddr import SMALL_DDR, kill, rows, tower

pytestmark = pytest.mark.slow

ONE = {"x": np.ones(1, np.float32)}
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}


@dataclass
class Cluster:
    api: ControlPlane
    web: object
    daemons: dict

    def source(self, factor):
        self.web.files[f"/models/{factor}.onnx"] = models.times(factor).SerializeToString()
        return f"{self.web.url}/models/{factor}.onnx"

    def declare(self, name, **spec):
        self.api.create(MODELS, manifest(name, spec))

    def edit(self, name, **spec):
        self.api.patch(f"{MODELS}/{name}", {"spec": spec})

    def status(self, name, reason, ready, desired):
        """Waits for it, about the current generation."""
        found = {}

        def reached():
            found.update(self.api.get(f"{MODELS}/{name}"))
            status = found.get("status")
            return status and (found["metadata"]["generation"], reason, ready, desired) == (
                status["conditions"][0]["observedGeneration"],
                status["conditions"][0]["reason"],
                status["readyNodes"],
                status["desiredNodes"],
            )

        wait_until(reached)
        return found["status"]

    def add_node(self, name):
        labels = {"stream.com/npu.offered": "true", "pool": name}
        self.api.create(NODES, {"metadata": {"name": name, "labels": labels}, **READY})

    def add_pod(self, node):
        daemon_set = self.api.get("/apis/apps/v1/namespaces/default/daemonsets/npu-serving")
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "controller": True}
        owner |= {key: daemon_set["metadata"][key] for key in ("name", "uid")}
        pod = daemon_set["spec"]["template"]
        pod["metadata"] |= {"name": f"pod-{node}", "ownerReferences": [owner]}
        pod["spec"]["nodeName"] = node
        uid = self.api.create(PODS, pod)["metadata"]["uid"]
        self.api.patch(f"{PODS}/pod-{node}/status", READY)
        return uid

    @contextmanager
    def daemon(self, node, *arguments, card=STCP920):
        """On a node that has had one, it takes the place of the last."""
        cards = self.api.folder / f"cards-{node}"
        if cards.exists():
            for kind in (PODS, REPORTS):
                self.api.delete(f"{kind}/pod-{node}")
        else:
            self.add_node(node)
            create_cards(cards, 1, card)
        uid = self.add_pod(node)
        with serve(
            "--kubernetes",
            "--allow-source=builtin://",
            f"--allow-source={self.web.url}/models",
            *arguments,
            **self.api.environment_of("npu-serving", f"pod-{node}"),
            POD_NAMESPACE="default",
            POD_NAME=f"pod-{node}",
            POD_UID=uid,
            POD_IP="127.0.0.1",
            NODE_NAME=node,
            STC_STATE_DIR=str(cards),
            STC_SOURCE_AUTHORITY=(self.api.folder / "certificate.pem").read_text(),
        ) as daemon:
            yield daemon

    def remove_node(self, node):
        self.api.delete(f"{NODES}/{node}")


def manifest(name, spec):
    kind = {"apiVersion": "stream.com/v1alpha1", "kind": "NPUModel"}
    return {**kind, "metadata": {"name": name}, "spec": spec}


def answer(daemon, name):
    return daemon.infer(name, ONE)["y"].item()


def message(cluster, name):
    return cluster.api.get(f"{MODELS}/{name}")["status"]["conditions"][0]["message"]


def holds(daemon, name):
    return name in {each.name for each in daemon.client.get_model_repository_index().models}


@contextmanager
def steady_requests(daemons, name):
    """Gives the set of answers. No request is retried, and none may fail."""
    answers, done = set(), threading.Event()

    def ask():
        while not done.wait(0.02):
            answers.update(answer(daemon, name) for daemon in daemons)

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield answers
        finally:
            done.set()
        asking.result()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with ExitStack() as stack:
        api = stack.enter_context(control_plane(folder))
        api.install_chart()
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        cluster = Cluster(api, stack.enter_context(https_server(folder, patch)), {})
        patch.delenv("SSL_CERT_FILE")  # The daemons are to trust it by STC_SOURCE_AUTHORITY.
        environment = api.environment_of("npu-controller") | {"POD_NAMESPACE": "default"}
        options = ["--daemonset=npu-serving", "--replace-after=2", "--metrics-port=0"]
        controller = subprocess.Popen([STC, "controller", *options], env=os.environ | environment)
        stack.enter_context(controller)
        stack.callback(controller.kill)
        for node in ("a", "b"):
            cluster.daemons[node] = stack.enter_context(cluster.daemon(node))
        yield cluster


@pytest.fixture
def as_admin(cluster, monkeypatch):
    """For clients in this process."""
    monkeypatch.setattr(
        kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", cluster.api.admin["KUBECONFIG"]
    )
    for name, value in cluster.api.admin.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _no_models(cluster):
    yield
    cluster.api.delete(MODELS)


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"source": None}, "source is required"),
        ({"config": {}, "batching": {}}, "with a config, give the batching"),
        ({"source": "http://127.0.0.1/m.onnx"}, "expected hf://"),
        ({"source": "hf://owner"}, "expected hf://"),
        ({"source": "https://me:pw@127.0.0.1/m.onnx"}, "credentials belong"),
        ({"source": "s3://bucket/a/../m.onnx"}, "must not contain"),
        ({"source": "s3://bucket/m.onnx#sha256=00"}, "as spec.sha256"),
        ({"sha256": "abc"}, "spec.sha256"),
        ({"precision": "fp8"}, "spec.precision"),
        ({"keepFp32": "fix.txt"}, "spec.keepFp32"),
        ({"clusters": 0}, "spec.clusters"),
        ({"batching": {"maxBatchSize": -1}}, "maxBatchSize"),
        ({"batching": {"maxBatchSize": 4, "preferredBatchSizes": [8]}}, "none of them exceeds"),
        ({"warmupShapes": [{"x": [0]}]}, "warmupShapes"),
        ({"nodeSelector": {"pool": "a b"}}, "nodeSelector"),
    ],
)
def test_the_schema_rejects_a_bad_spec(cluster, spec, complaint):
    with pytest.raises(RefusedError, match=complaint):
        cluster.declare("m", **{"source": "builtin://digits", **spec})


def test_the_schema_takes_the_example_but_no_name_too_long_for_a_label(cluster):
    example = yaml.safe_load((REPOSITORY / "deploy/examples/npumodel.yaml").read_text())
    assert cluster.api.create(f"{MODELS}?dryRun=All", example)["spec"] == example["spec"]
    with pytest.raises(RefusedError, match="63"):
        cluster.declare("m" * 64, source="builtin://digits")


def test_a_failure_is_reported_whatever_characters_it_quotes(cluster):
    cluster.declare("m", source=(source := "/模型/𠮷😀.onnx"))
    assert source in cluster.status("m", "LoadFailed", 0, 2)["failures"][0]["message"]


def test_edits_and_a_move_lose_no_request_and_a_delete_unloads(cluster):
    a, b = cluster.daemons.values()
    cluster.declare("m", source=cluster.source(2), nodeSelector={"pool": "a"})
    assert cluster.api.run("kubectl", "wait", "--for=condition=Ready", "npumodel/m").returncode == 0
    assert (holds(a, "m"), holds(b, "m")) == (True, False)
    with steady_requests((a, b), "m") as answers:
        cluster.edit("m", source=f"{cluster.web.url}/models/gone.onnx?signature=secret")
        (failure,) = cluster.status("m", "LoadFailed", 0, 1)["failures"]
        assert failure["message"] == (
            f"{cluster.web.url}/models/gone.onnx: cannot download it: the server answered with "
            "status 404 (generation 1 is still served)"
        )
        cluster.edit("m", source=cluster.source(3), nodeSelector={"pool": "b"})
        cluster.api.run("kubectl", "wait", "--for=condition=Ready", "npumodel/m")
        assert answer(b, "m") == 3
        wait_until(lambda: not holds(a, "m"))
        assert answer(a, "m") == 3
    assert answers == {2, 3}
    cluster.api.delete(f"{MODELS}/m")
    wait_until(lambda: not holds(b, "m"))
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        answer(b, "m")


def test_broken_and_slow_models_hold_up_no_other(cluster):
    released = threading.Event()
    cluster.web.files["/models/slow.onnx"] = lambda _: released.wait()
    try:
        cluster.declare("slow", source=f"{cluster.web.url}/models/slow.onnx")
        cluster.declare("foreign", source=f"{cluster.web.url}/models2/m.onnx")
        cluster.declare("late", source=f"{cluster.web.url}/models/7.onnx")
        cluster.declare("good", source="builtin://digits", batching={"maxBatchSize": 4})
        cluster.status("late", "LoadFailed", 0, 2)
        cluster.source(7)
        cluster.status("good", "Ready", 2, 2)
        cluster.status("slow", "Loading", 0, 2)
        cluster.status("foreign", "LoadFailed", 0, 2)
        table = cluster.api.run("kubectl", "get", "npumodel", "foreign").stdout.splitlines()
        assert table[1].split()[:4] == ["foreign", "0", "2", "LoadFailed"]
        assert "is not an allowed source" in table[1]
        a = cluster.daemons["a"]
        assert a.client.is_server_ready()
        assert a.client.get_model_config("good").config.max_batch_size == 4
        cluster.edit("slow", source=cluster.source(5))
        cluster.status("slow", "Ready", 2, 2)
        cluster.status("late", "Ready", 2, 2)
    finally:
        released.set()


def test_the_status_follows_nodes_and_their_labels(cluster):
    cluster.declare("m", source="builtin://digits", nodeSelector={"size": "large"})
    cluster.status("m", "NoMatchingNodes", 0, 0)
    cluster.add_node("empty")
    for node in ("a", "empty"):
        cluster.api.patch(f"{NODES}/{node}", {"metadata": {"labels": {"size": "large"}}})
    assert cluster.status("m", "NoDaemon", 1, 2)["failures"][0]["node"] == "empty"
    cluster.remove_node("empty")
    assert not cluster.status("m", "Ready", 1, 1)["failures"]
    cluster.api.patch(f"{NODES}/a", {"metadata": {"labels": {"size": None}}})
    wait_until(lambda: not holds(cluster.daemons["a"], "m"))


def test_a_model_split_by_layers_is_ready_while_it_has_all_its_parts(cluster):
    cluster.web.files["/models/tower.onnx"] = tower().SerializeToString()
    spec = {"source": f"{cluster.web.url}/models/tower.onnx", "batching": {"maxBatchSize": 1}}
    with cluster.daemon("small", card=SMALL_DDR) as daemon:
        cluster.declare("m", **spec, clusters=4, nodeSelector={"pool": "small"})
        cluster.status("m", "Ready", 1, 1)
        assert_close(daemon.infer("m", rows(1)).values(), oracle(tower(), rows(1)))
        kill(cards := cluster.api.folder / "cards-small", 2)
        (failure,) = cluster.status("m", "LoadFailed", 0, 1)["failures"]
        assert "holds a part of it has a fault" in failure["message"]
        reset_card(cards, 0)
        cluster.status("m", "Ready", 1, 1)
    cluster.remove_node("small")


def test_a_new_daemon_tries_its_models_first_is_replaced_if_its_card_fails_and_withdraws(cluster):
    def labels():
        return cluster.api.get(f"{REPORTS}/pod-c")["metadata"]["labels"]

    here = {"nodeSelector": {"pool": "c"}}
    cluster.declare("m", source=cluster.source(2), **here)
    cluster.declare("digits", source=cluster.source(2), **here)
    with cluster.daemon("c", "--shutdown-delay=60", "builtin://digits") as c:
        assert answer(c, "m") == 2
        (failure,) = cluster.status("digits", "LoadFailed", 0, 1)["failures"]
        assert "give the NPUModel another name" in failure["message"]

        cards = {"STC_STATE_DIR": str(cluster.api.folder / "cards-c")}
        fault = [STC, "fault", "inject", "overheat", "--card", "0"]
        subprocess.run(fault, env=os.environ | cards, check=True)
        wait_until(lambda: "deletionTimestamp" in cluster.api.get(f"{PODS}/pod-c")["metadata"])
        assert "models.stream.com/m" not in labels()
        pods = cluster.api.get(PODS)["items"]
        assert sum("deletionTimestamp" in pod["metadata"] for pod in pods) == 1

        c.process.terminate()
        wait_until(lambda: not cluster.api.get(f"{REPORTS}/pod-c")["report"]["models"])
    cluster.remove_node("c")


def test_a_rollout_with_the_source_down_loses_nothing_and_halts_without_the_cache(
    cluster, tmp_path, capfd
):
    a, here = cluster.daemons["a"], {"nodeSelector": {"pool": "e"}}
    cluster.declare("m", source=cluster.source(11), **here)
    cluster.declare("other", source="builtin://digits", **here)
    cluster.declare("never", source=f"{cluster.web.url}/models/never.onnx", **here)
    cache = f"--cache-dir={tmp_path}"
    with ExitStack() as stack:
        old = stack.enter_context(cluster.daemon("e", cache))
        first_served = cluster.status("m", "Ready", 1, 1)["firstServedTime"]
        del cluster.web.files["/models/11.onnx"]
        with steady_requests([a], "m") as answers:
            wait_until(lambda: answers)
            old.process.terminate()
            assert old.process.wait(timeout=60) == 0
            assert stack.enter_context(cluster.daemon("e", cache)).client.is_server_ready()
        assert answers == {11}
    with cluster.daemon("e") as new:
        assert not new.client.is_server_ready()
        assert 'not ready until model \\"m\\" loads' in capfd.readouterr().err
        status = cluster.status("m", "LoadFailed", 0, 1)
        assert status["firstServedTime"] == first_served
        wait_until(lambda: "pod-e is not ready without this model" in message(cluster, "m"))
        wait_until(lambda: 'it lacks the model "m"' in message(cluster, "other"))
        wait_until(lambda: a.client.is_model_ready("other"))
        for name in ("m", "never"):
            with pytest.raises(InferenceServerException, match="not ready on any daemon"):
                a.infer(name, ONE, client_timeout=30)
        cluster.source(11)
        wait_until(new.client.is_server_ready)
        wait_until(lambda: a.client.is_model_ready("m"))
    cluster.remove_node("e")


def test_a_daemons_own_model_is_forwarded_when_its_card_is_lost(cluster, tmp_path):
    (path := tmp_path / "no label 模型.onnx").write_bytes(models.times(2).SerializeToString())
    with cluster.daemon("f", path) as lost, cluster.daemon("g", path) as peer:
        wait_until(lambda: cluster.api.get(f"{REPORTS}/pod-g")["report"]["ready"])
        inject(cluster.api.folder / "cards-f", Kind.LOST, 0, time.time_ns())
        assert answer(lost, path.stem) == 2
        assert peer.metric("stc_serving_requests_total", outcome="ok") == 1
    for node in "fg":
        cluster.remove_node(node)


@pytest.mark.anyio
async def test_a_slow_download_delays_readiness_only_so_long_and_a_stop_not_at_all(
    cluster, tmp_path, as_admin
):
    released = threading.Event()
    cluster.web.files["/models/slow.onnx"] = lambda _: released.wait()
    cluster.declare(
        "slow", source=f"{cluster.web.url}/models/slow.onnx", nodeSelector={"pool": "d"}
    )
    cluster.add_node("d")
    trust = {"STC_SOURCE_AUTHORITY": (cluster.api.folder / "certificate.pem").read_text()}
    agent_settings = AgentSettings(
        "default", "pod-d", "uid", "127.0.0.1", "d", SourcePolicy(), ready_timeout_s=1
    )
    settings = Settings(
        ControlSettings(),
        tmp_path,
        source_credentials=SourceCredentials(trust),
        agent_settings=agent_settings,
    )
    try:
        async with run_daemon(settings, held_clusters(os.environ), CollectorRegistry()) as daemon:
            assert (daemon.local.ready, daemon.local.served()) == (True, [])
    finally:
        released.set()
        cluster.remove_node("d")


@pytest.mark.anyio
async def test_an_outage_unloads_nothing_and_an_expired_watch_misses_nothing(
    cluster, monkeypatch, caplog, as_admin
):
    async def until(condition):
        await asyncio.to_thread(wait_until, condition)

    a, b = cluster.daemons.values()
    cluster.declare("m", source=cluster.source(2), nodeSelector={"pool": "a"})
    cluster.declare("gone", source="builtin://digits", nodeSelector={"pool": "none"})
    cluster.status("m", "Ready", 1, 1)
    monkeypatch.setattr("daemonkit.k8s._PAGE_ITEMS", 1)
    async with connected() as api:
        # One sees the outage. The other sleeps through it, and then watches from too long ago.
        informer, asleep = (Informer(api, MODELS, NpuModel.read, lambda: None) for _ in range(2))
        following = asyncio.gather(informer.run(), asleep.run())
        await until(lambda: informer.current and asleep.current)
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)
        cluster.api.delete(f"{MODELS}/gone")
        assert answer(b, "m") == 2
        with steady_requests((a, b), "m") as answers:
            cluster.api.kill("kube-apiserver")  # The next one remembers no events.
            following = asyncio.create_task(informer.run())
            await until(lambda: not informer.current)
            assert informer.objects.keys() == {"m", "gone"}
            cluster.api.start_api_server()
            waking = asyncio.create_task(asleep.run())
            await until(lambda: informer.objects.keys() == asleep.objects.keys() == {"m"})
            following.cancel()
            waking.cancel()
            assert "too old resource version" in caplog.text
            cluster.edit("m", source=cluster.source(3))
            cluster.status("m", "Ready", 1, 1)
            await until(lambda: answers == {2, 3})


def test_an_ensemble_follows_its_members_npumodels(cluster):
    def step(name, given, made):
        return {"model_name": name, "input_map": {"x": given}, "output_map": {"y": made}}

    one = {"data_type": "TYPE_FP32", "dims": [1]}
    config = {
        "input": [{"name": "x", **one}],
        "output": [{"name": "y", **one, "label_filename": "labels"}],
        "ensemble_scheduling": {"step": [step("first", "x", "t"), step("second", "t", "y")]},
    }
    cluster.declare("both", config=config, files={"labels": "product\r\n"})
    cluster.status("both", "LoadFailed", 0, 2)
    assert 'step "first": its model is not loaded' in message(cluster, "both")
    cluster.declare("first", source=cluster.source(2))
    cluster.declare("second", source=cluster.source(3))
    cluster.status("both", "Ready", 2, 2)
    with steady_requests(cluster.daemons.values(), "both") as answers:
        wait_until(lambda: answers)
        cluster.edit("second", source=cluster.source(5))
        wait_until(lambda: 10 in answers)
    assert answers == {6, 10}
    outputs = [InferRequestedOutput("y", class_count=1)]
    assert cluster.daemons["a"].infer("both", ONE, outputs=outputs)["y"][0].endswith(b":0:product")
    cluster.api.delete(f"{MODELS}/first")
    cluster.status("both", "LoadFailed", 0, 2)


def test_the_stateful_example_keeps_a_sequence_that_another_node_forwards(cluster):
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    cluster.web.files["/models/silero.onnx"] = path.read_bytes()
    spec = yaml.safe_load((EXAMPLES / "npumodel-stateful.yaml").read_text())["spec"]
    spec |= {"source": f"{cluster.web.url}/models/silero.onnx", "nodeSelector": {"pool": "a"}}
    cluster.declare("silero", **spec)
    cluster.status("silero", "Ready", 1, 1)
    session, state = onnxruntime.InferenceSession(str(path)), np.zeros((2, 1, 128), np.float32)
    for n in range(3):
        feeds = {"input": normal(1, 576, seed=n), "sr": np.array(16_000)}
        expected, state = session.run(None, feeds | {"state": state})
        found = cluster.daemons["b"].infer("silero", feeds, sequence_id=1, sequence_start=not n)
        np.testing.assert_allclose(found["output"], expected, atol=1e-5)


def test_the_api_server_takes_the_example_ensemble(cluster):
    for each in yaml.safe_load_all((EXAMPLES / "npumodel-ensemble.yaml").read_text()):
        assert cluster.api.create(MODELS, each)["spec"] == each["spec"]


def test_clips_and_images_are_served_where_their_models_are_and_elsewhere(cluster, tmp_path):
    folders = audio.write_whisper(tmp_path / "whisper"), images.write_classifier(tmp_path / "pets")
    for folder in folders:
        npu.compile(folder).save(path := folder.with_suffix(".stcm"))
        cluster.web.files[f"/models/{path.name}"] = path.read_bytes()
        source = f"{cluster.web.url}/models/{path.name}"
        cluster.declare(folder.name, source=source, nodeSelector={"pool": "a"})
    for folder in folders:
        cluster.status(folder.name, "Ready", 1, 1)

    def upload(node, route, model, file):
        url = f"http://{cluster.daemons[node].http_address}{route}"
        response = httpx.post(url, data={"model": model}, files={"file": file}, timeout=60)
        return response.raise_for_status().json()

    clip, picture = audio.encoded(audio.noise(1.5)), images.good_files()["JPEG rotated"]
    texts = [upload(node, "/v1/audio/transcriptions", "whisper", clip)["text"] for node in "ab"]
    assert texts[0] == texts[1] != ""
    for node in "ab":
        (found,) = upload(node, "/classify", "pets", picture)["data"]
        np.testing.assert_allclose(found["probs"], images.probabilities_of(picture), 1e-4, 1e-5)


# These come last: uninstalling the chart revokes the daemons' tokens.
def test_models_outlive_the_chart_and_a_new_release_adopts_them(cluster):
    cluster.declare("kept", source="builtin://digits", nodeSelector={"pool": "none"})
    assert cluster.api.run("helm", "uninstall", "npu", "--no-hooks").returncode == 0
    cluster.api.install_chart()
    assert cluster.api.answers(f"{MODELS}/kept")


def test_an_upgrade_brings_its_definition(cluster, tmp_path):
    chart = shutil.copytree(REPOSITORY / "helm/stream-npu", tmp_path / "chart")
    template = chart / "templates/crd-npumodels.yaml"
    template.write_text(template.read_text().replace("maxItems: 32", "maxItems: 33"))
    assert cluster.api.run("helm", "upgrade", "npu", chart).returncode == 0
    stored = cluster.api.run("kubectl", "get", "crd", "npumodels.stream.com", "--output=yaml")
    assert "maxItems: 33" in stored.stdout
