"""Who may call the chart's daemons, and what one node's credentials are good for."""

import pytest
import yaml

from tests.e2e.examples import RIGHT_ANSWERS, call_service
from tests.e2e.kubectl import wait_for
from tests.e2e.release import NAME, for_our_release
from tests.support.commands import CommandError
from tests.support.paths import EXAMPLES


def test_a_pod_without_the_token_is_rejected(release, workloads):
    service = release.namespace.get("service", f"{NAME}-serving")
    assert "--token-file" in call_service(workloads, service).final_log("Failed")
    assert {pod.execute("id", "-u") for pod in release.pods("serving")} == {"65532\n"}


def test_the_example_client_has_the_token(release):
    job = yaml.safe_load(for_our_release((EXAMPLES / "client-job.yaml").read_text()))
    arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
    arguments[arguments.index(f"{NAME}-serving:8001")] = release.address()  # There may be no DNS.
    release.namespace.apply(job)
    try:
        (pod,) = wait_for("its pod", lambda: release.namespace.pods("job-name=client"))
        assert RIGHT_ANSWERS in pod.final_log("Succeeded")
    finally:
        release.namespace.kubectl("delete", "job", "client")


def test_a_nodes_credentials_change_nothing_of_another_node(release, tmp_path):
    own, other = release.nodes()[:2]
    plugin, daemon = (own.pod(each).credentials(tmp_path) for each in ("plugin", "serving"))

    def try_to_apply(account, manifest):
        """By server-side apply, which needs no right to read."""
        options = ("--server-side", "--force-conflicts", "--dry-run=server", "--validate=false")
        account.kubectl("apply", *options, "--filename=-", stdin=yaml.safe_dump(manifest))

    def change_label(node):
        metadata = {"name": node.name, "labels": {"stream.com/npu.count": "9"}}
        try_to_apply(plugin, {"apiVersion": "v1", "kind": "Node", "metadata": metadata})

    def change_report(node):
        report = release.namespace.get("npumodelreport", node.pod("serving").name)
        report["metadata"] = {"name": report["metadata"]["name"]}
        report["report"]["grpcPort"] = 1
        try_to_apply(daemon, report)

    for change in (change_label, change_report):
        change(own)
        with pytest.raises(CommandError, match="ValidatingAdmissionPolicy"):
            change(other)


def test_a_namespaces_admin_may_declare_models_and_its_viewer_only_see_them(release):
    for role in ("admin", "view"):
        options = (f"--clusterrole={role}", f"--user={role}")
        release.namespace.kubectl("create", "rolebinding", role, *options)
    apply = ("apply", "--dry-run=server", "--filename", EXAMPLES / "npumodel.yaml")
    wait_for("the roles to be aggregated", lambda: release.namespace.kubectl(*apply, "--as=admin"))
    assert release.namespace.get("npumodels", "--as=view") == []
    with pytest.raises(CommandError, match="cannot create"):
        release.namespace.kubectl(*apply, "--as=view")
