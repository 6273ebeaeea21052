import signal
import socket
import subprocess
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

from npu.hardware.state.node import create_cards
from tests.deviceplugin.exporter.pages import Page
from tests.support.daemons import STC, only_error, stc, wait_until
from tests.support.fake_pod_resources import pod, reply
from tests.support.paths import REPOSITORY


@contextmanager
def running(state_dir, pod_resources_dir, *flags):
    """`stc exporter` on a free port: its process, and a function that fetches a path."""
    command = [STC, "exporter", "--port", "0", "--pod-resources-dir", pod_resources_dir, *flags]
    command += ["--registry-dir", pod_resources_dir]
    command += ["--kubelet-dir", state_dir / "no-plugin"]
    environ = {"STC_STATE_DIR": str(state_dir), "PYTHONPATH": str(REPOSITORY)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environ, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            root = process.stdout.readline().split()[1].removesuffix("/metrics")

            def get(path):
                without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with without_proxy.open(root + path, timeout=60) as response:
                    return response.read().decode()

            yield process, get
        finally:
            process.kill()


def test_it_names_holders_under_the_configured_prefix(tmp_path, environ, pod_resources):
    pod_resources.answer = reply(
        pod("ours", "example.com/npu-cluster", "cluster-6"),
        pod("theirs", "stream.com/npu", "card-0"),
    )
    with running(tmp_path, pod_resources.folder, "--resource-prefix", "example.com") as (_, get):
        wait_until(lambda: Page(get("/metrics")).holders())
        assert Page(get("/metrics")).holders() == [(6, "ours")]
        assert get("/metrics?name[]=stc_npu_cards").splitlines()[2:] == ["stc_npu_cards 2.0"]
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get("/")


def test_it_stays_up_with_no_cards_and_no_kubelet_and_finds_cards_made_later(tmp_path):
    state_dir = tmp_path / "cards"
    with running(state_dir, tmp_path / "no-kubelet") as (process, get):
        wait_until(lambda: Page(get("/metrics")).values("stc_npu_attribution_error") == [1])
        assert Page(get("/metrics")).values("stc_npu_cards") == [0]
        assert Page(get("/metrics")).values("stc_npu_plugin_up") == [0]
        assert get("/healthz") == "ok\n"
        assert not state_dir.exists()
        create_cards(state_dir, 1)
        assert Page(get("/metrics")).values("stc_npu_healthy") == [1]
        process.terminate()
        assert process.communicate()[1].count("no NPU card") == 1


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_hung_kubelet_holds_up_neither_a_scrape_nor_a_clean_stop(
    tmp_path, environ, pod_resources, stop_signal
):
    asked, given_up = threading.Event(), threading.Event()

    def hang(call):
        call.add_callback(given_up.set)
        asked.set()
        given_up.wait(60)
        return reply()

    pod_resources.answer = hang
    with running(tmp_path, pod_resources.folder) as (process, get):
        assert asked.wait(60)
        assert Page(get("/metrics")).values("stc_npu_healthy") == [1, 1]
        process.send_signal(stop_signal)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == 0


def test_bad_flags_are_refused_by_name(tmp_path):
    def error(*flags):
        return only_error(stc("exporter", "--pod-resources-dir", tmp_path, *flags))

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"cannot listen on 127.0.0.1:{port}" in error("--port", port)
    assert "--resource-prefix" in error("--port", "0", "--resource-prefix", "stream.com/npu")
