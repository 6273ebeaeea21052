"""The commands with which the README and "Your first cluster" get a first answer."""

import json
import os
import socket
import subprocess

import pytest

from tests.e2e.examples import RIGHT_ANSWERS
from tests.e2e.kubectl import TIMEOUT_S
from tests.e2e.release import for_our_release
from tests.support.daemons import STC
from tests.support.file_servers import files_of, for_others, hub_server
from tests.support.fused_models import SMOLLM
from tests.support.manuals import code_blocks
from tests.support.paths import REPOSITORY
from tests.support.serving.text import write_tiny

FIRST_CLUSTER = "getting-started/first-cluster.md"


def run_steps(namespace, page, *words, port=None):
    """Run the page's blocks that have one of these words, and give what they print."""
    blocks = [text for _, text in code_blocks(page, "sh") if any(x in text for x in words)]
    if port:  # If it were taken, the token would go to whatever listens there.
        socket.create_server(("127.0.0.1", port)).close()
    # A person sees the tunnel open before typing the next line.
    pause = f' &\ntrap "kill $!" EXIT\nuntil (: </dev/tcp/127.0.0.1/{port}); do sleep 0.1; done\n'
    script = for_our_release("".join(blocks)).replace(" &\n", pause)
    variables = {
        "KUBECONFIG": str(namespace.kubeconfig),
        "PATH": f"{STC.parent}:{os.environ['PATH']}",
    }
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=REPOSITORY,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT_S,
    )
    namespace.kubectl("delete", "npumodels", "--all")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_steps_get_an_answer(release):
    assert RIGHT_ANSWERS in run_steps(release.namespace, "../README.md", "helm", port=8001)


@pytest.mark.long
def test_the_first_clusters_job_runs(release):
    try:
        assert RIGHT_ANSWERS in run_steps(release.namespace, FIRST_CLUSTER, "inference-job")
    finally:
        release.namespace.other("default").kubectl("delete", "jobs", "--all")


@pytest.mark.long
def test_the_first_clusters_model_chats(any_release, own_address, tmp_path):
    with for_others(hub_server, tmp_path, own_address) as hub:
        hub.publish(files_of(write_tiny(tmp_path / "tiny"), SMOLLM))
        any_release.uninstall()
        any_release.install({"serving": {"extraEnv": [{"name": "HF_ENDPOINT", "value": hub.url}]}})
        try:
            printed = run_steps(any_release.namespace, FIRST_CLUSTER, "smollm", port=8000)
        finally:
            any_release.uninstall()
    reply, _ = json.JSONDecoder().raw_decode(printed[printed.index('{"') :])
    assert reply["choices"][0]["message"]["role"] == "assistant"
    assert 0 < reply["usage"]["completion_tokens"] <= 16
