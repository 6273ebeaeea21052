"""These tests need a Kubernetes cluster. See CONTRIBUTING.md."""

import shlex
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from serving.digits import HELD_OUT_PATH, MODEL_PATH
from tests.e2e.examples import apply_example, wait_for_right_answers
from tests.e2e.kubectl import Namespace, wait_for
from tests.e2e.release import ALL_DEVICES, NAME, Node, Release, under_prefix
from tests.support.commands import CommandError, run
from tests.support.onnx_models import oracle

WORKLOADS = f"{NAME}-workloads"


def pytest_addoption(parser):
    group = parser.getgroup("cluster")
    group.addoption("--kubeconfig", type=Path, help="The cluster to test on. There is no default.")
    group.addoption(
        "--on-node",
        help="A command that takes a node's name and a command to run there, such as `docker exec`."
        " Without it, the tests that kill the kubelet or the plugin are skipped.",
    )
    group.addoption(
        "--restart-kubelet",
        default="systemctl restart kubelet",
        help="What restarts the kubelet, on a node. Default: %(default)s.",
    )
    group.addoption(
        "--own-address",
        help="This machine's address on the cluster's network, if it and the pods reach each other."
        " Without it, the tests that run a file server, a client and Prometheus here are skipped.",
    )
    group.addoption(
        "--restart-api-server",
        help="What restarts the API server, run here. Without it, the drill is skipped.",
    )
    group.addoption(
        "--earlier-release",
        help="The commit of a release whose image the nodes have too."
        " Without it, the upgrade from that release is skipped.",
    )


def needed(config, option):
    return config.getoption(option) or pytest.skip(f"needs {option}")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    if figures := [figure for report in reports for figure in report.user_properties]:
        terminalreporter.section("measured")
        for what, seconds in figures:
            terminalreporter.line(f"{seconds:5.1f} s  {what}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the pods as they were at a failure, since the clean-up is about to remove them."""
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        for name in (NAME, WORKLOADS):
            with suppress(CommandError):
                report.sections.append((f"pods in {name}", cluster.other(name).describe_pods()))
    return report


@pytest.fixture
def stopwatch(request):
    """`with stopwatch(what)` adds a figure to the summary. No test fails for being slow."""

    @contextmanager
    def measure(what):
        started = time.monotonic()
        yield
        request.node.user_properties.append((what, time.monotonic() - started))

    return measure


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    if not (kubeconfig := pytestconfig.getoption("kubeconfig")):
        pytest.exit("name a cluster with --kubeconfig=FILE, or run `make cluster-test`", 1)
    if missing := [name for name in ("helm", "kubectl", "promtool") if not shutil.which(name)]:
        pytest.exit(f"not on the PATH: {', '.join(missing)}", 1)
    cluster = Namespace(kubeconfig)
    if any(under_prefix(node["metadata"]["labels"], "stream.com") for node in cluster.get("nodes")):
        pytest.exit("this cluster already has cards, which the tests would break", 1)
    return cluster


@contextmanager
def new_namespace(cluster, name, pod_security):
    cluster.kubectl("create", "namespace", name)
    try:
        enforce = f"pod-security.kubernetes.io/enforce={pod_security}"
        cluster.kubectl("label", "namespace", name, enforce)
        namespace = cluster.other(name)
        wait_for("its service account", lambda: namespace.get("serviceaccount", "default"))
        yield namespace
    finally:
        cluster.kubectl("delete", "namespace", name)


@pytest.fixture(scope="session")
def any_release(cluster):
    """The release in whatever state the last test left it, which may be uninstalled."""
    with new_namespace(cluster, NAME, "privileged") as namespace:
        release = Release(namespace)
        yield release
        release.uninstall()


@pytest.fixture
def release(any_release):
    """The chart with its default values, and every card in order."""
    if not any_release.is_installed():
        any_release.install()
    any_release.wait_until_ready()
    for node in any_release.nodes():
        node.wait_for_devices(ALL_DEVICES)
    return any_release


@pytest.fixture(scope="session")
def _workloads(cluster):
    with new_namespace(cluster, WORKLOADS, "restricted") as namespace:
        yield namespace


@pytest.fixture
def tenants(_workloads):
    """An empty namespace that admits only unprivileged pods of users other than root."""
    yield _workloads
    _workloads.kubectl("delete", "deployments,jobs,services,pods", "--all")
    wait_for("the test's pods to go", lambda: not _workloads.get("pods"))


@pytest.fixture
def workloads(release, tenants):
    """That namespace, beside the chart with its default values."""
    return tenants


@pytest.fixture
def drill(workloads):
    """The pod of the failure drill, at work."""
    apply_example(workloads, "failure-drill")
    (pod,) = wait_for("the drill", lambda: [p for p in workloads.pods("app=drill") if p.node])
    wait_for_right_answers(pod)
    return pod


@pytest.fixture
def drill_node(release, drill):
    return Node(release, drill.node)


@pytest.fixture
def break_card(release):
    """`break_card(node, card, kind)` injects a fault. The card is reset after the test."""
    broken = set()

    def inject(node, card, kind, *options):
        broken.add((node, card))
        node.stc("fault", "inject", kind, *(options or ("--card", card)))

    yield inject
    for node, card in broken:
        node.stc("smi", "-r", "-i", card)


@pytest.fixture(scope="session")
def on_node(pytestconfig):
    """`on_node(node, command)` runs a command as root on the node itself."""
    prefix = needed(pytestconfig, "--on-node")
    return lambda node, command: run(*shlex.split(prefix), node.name, *shlex.split(command))


@pytest.fixture(scope="session")
def own_address(pytestconfig):
    return needed(pytestconfig, "--own-address")


@pytest.fixture(scope="session")
def restart_api_server(pytestconfig):
    command = needed(pytestconfig, "--restart-api-server")
    return lambda: run(*shlex.split(command))


@pytest.fixture(scope="session")
def earlier_release(pytestconfig):
    return needed(pytestconfig, "--earlier-release")


@pytest.fixture(scope="module")
def digits():
    """Inputs, each with ONNX Runtime's answer."""
    with np.load(HELD_OUT_PATH) as held_out:
        batches = [{"image": image[None]} for image in held_out["images"][:5]]
    return [(feeds, oracle(MODEL_PATH, feeds)[0]) for feeds in batches]
