"""An earlier release, in use, is upgraded by the steps in CHANGELOG.md."""

import hashlib
import json
from functools import partial

import pytest
from tritonclient.utils import InferenceServerException

from serving.digits import MODEL_PATH
from tests.e2e.clients import over_many_connections, steady_load
from tests.e2e.examples import wait_for_right_answers
from tests.e2e.kubectl import wait_for
from tests.e2e.release import ALL_DEVICES, CLUSTER_CARD, NAME, SHARED_CARD, samples
from tests.support.commands import CommandError, run
from tests.support.file_servers import for_others, https_server
from tests.support.onnx_models import TOLERANCE, relative_error
from tests.support.paths import CHART, REPOSITORY

pytestmark = pytest.mark.long

TOKEN = "the-callers-own-token"
CRDS = ("npumodels.stream.com", "npumodelreports.stream.com")


@pytest.fixture(scope="module")
def earlier(earlier_release, tmp_path_factory):
    """Its chart and examples."""
    folder = tmp_path_factory.mktemp("earlier")
    archive = folder / "release.tar"
    run("git", "-C", REPOSITORY, "archive", "--output", archive, earlier_release, "helm", "deploy")
    run("tar", "--extract", "--file", archive, "--directory", folder)
    return folder


@pytest.fixture(scope="module")
def files(own_address, tmp_path_factory):
    with for_others(https_server, tmp_path_factory.mktemp("files"), own_address) as server:
        server.files["/digits.onnx"] = MODEL_PATH.read_bytes()
        yield server


@pytest.fixture
def vacant(any_release, tenants):
    """The release's namespace, with no release or CRD, and a Secret that has the callers' token."""
    release, kubectl = any_release, any_release.namespace.kubectl
    release.uninstall()
    kubectl("delete", "crd", *CRDS, "--ignore-not-found")
    kubectl("create", "secret", "generic", "own", f"--from-literal=tokens={TOKEN}")
    yield release
    kubectl("delete", "npumodels", "--all")
    kubectl("delete", "secret", "own")
    for node in release.nodes():
        for card in (CLUSTER_CARD, SHARED_CARD):
            node.stc("smi", "-r", "-i", card)
    release.uninstall()


def specs(files, node):
    """Between them, they have every field that the first release had."""
    return {
        "plain": {"source": "builtin://digits"},
        "on-one-node": {
            "source": "builtin://digits",
            "precision": "fp32",
            "nodeSelector": {"kubernetes.io/hostname": node.name},
        },
        "tuned": {
            "source": f"{files.url}/digits.onnx",
            "sha256": hashlib.sha256(files.files["/digits.onnx"]).hexdigest(),
            "keepFp32": ["logits"],
            "strictFp16": True,
            "clusters": 2,
            "batching": {"maxBatchSize": 8, "maxDelayMicroseconds": 50, "preferredBatchSizes": [4]},
            "warmupShapes": [{"image": [1, 1, 8, 8]}],
        },
    }


def declared(release):
    return {
        each["metadata"]["uid"]: (each["metadata"]["generation"], each["spec"])
        for each in release.namespace.get("npumodels")
    }


def images(release):
    return {pod["spec"]["containers"][0]["image"] for pod in release.namespace.get("pods")}


def faults(node):
    return json.loads(node.stc("fault", "list", "--json"))


def instructions(node):
    page = node.pod("exporter").metrics_page(9836)
    found = samples(page, "stc_npu_cluster_instructions_total")
    return {each.labels["npc_cluster"]: each.value for each in found}


def check(_, answer, expected):
    """The first release's default precision was FP16."""
    assert relative_error(answer, expected) < TOLERANCE["fp16"]


@pytest.mark.parametrize(("program", "had_token"), [("helm3", True), ("helm", False)])
def test_models_cards_pods_and_callers_survive(
    vacant, earlier, files, tenants, digits, program, had_token
):
    release = vacant
    helm = partial(release.namespace.helm, program=program)

    def upgrade(**serving):
        helm("upgrade", NAME, CHART, "--reset-then-reuse-values", values={"serving": serving})
        release.wait_until_ready()

    sources = {"allowedSources": ["builtin://", files.url], "certificateAuthority": files.authority}
    values = {"npuModels": sources, "serving": {"tokenSecret": "own" if had_token else ""}}
    helm("install", NAME, earlier / "helm/stream-npu", values=values)
    release.wait_until_ready()
    first, _ = nodes = release.nodes()
    models = [release.declare(name, **spec) for name, spec in specs(files, first).items()]
    with pytest.raises(CommandError, match="unknown field"):
        release.declare("new", source="builtin://digits", task="none")
    tenants.kubectl("apply", "--filename", earlier / "deploy/examples/failure-drill.yaml")
    (drill,) = wait_for("the drill", lambda: [x for x in tenants.pods("app=drill") if x.node])
    wait_for_right_answers(drill)
    first.stc("fault", "inject", "ecc-uncorrectable", "--cluster", 4 * CLUSTER_CARD + 1)
    first.stc("fault", "inject", "ecc-correctable", "--cluster", 4 * SHARED_CARD, "--count", 3)
    first.wait_for_devices(ALL_DEVICES | {"npu-cluster": 3})
    release.wait_for_model(*models)
    (holder,) = (node for node in nodes if node.name == drill.node)

    def lasting():
        return declared(release), faults(first), release.address(), drill.container_id()

    with steady_load(release.address(), TOKEN, [(x, digits) for x in models], check) as load:
        before, earlier_images, counted = lasting(), images(release), instructions(holder)
        with pytest.raises(CommandError, match="use --reset-then-reuse-values"):
            helm("upgrade", NAME, CHART, "--reuse-values")
        upgrade(allowAnonymous=not had_token)
        load.wait_for_answers()
        if not had_token:
            upgrade(allowAnonymous=False, tokenSecret="own")
            load.wait_for_answers()

    assert lasting() == before
    assert not images(release) & earlier_images
    first.wait_for_devices(ALL_DEVICES | {"npu-cluster": 3})
    assert any(counted.values())
    assert all(count >= counted[cluster] for cluster, count in instructions(holder).items())
    release.declare("new", source="builtin://digits", task="none")
    release.wait_for_model(*models, "new")
    assert all("firstServedTime" in x["status"] for x in release.namespace.get("npumodels"))
    feeds, expected = digits[0]
    for model in (*models, "new"):
        for answer in over_many_connections(release.address(), TOKEN, model, feeds):
            assert relative_error(answer, expected) < TOLERANCE["fp32"]
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        over_many_connections(release.address(), "another", "plain", feeds)

    # The earlier image goes on working, in its pod and then in one that the new plugin prepares.
    wait_for_right_answers(drill)
    tenants.kubectl("delete", "pod", drill.name)
    (drill,) = wait_for("another drill", lambda: [x for x in tenants.pods("app=drill") if x.node])
    wait_for_right_answers(drill)
