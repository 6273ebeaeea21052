"""A real Prometheus on loopback, with the example's configuration and the chart's alerts."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import yaml

from tests.e2e.kubectl import wait_for
from tests.monitoring.queries import Prometheus
from tests.support.paths import CHART, EXAMPLES


@contextmanager
def process(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as started:
        try:
            yield started
        finally:
            started.kill()


def example_config():
    return yaml.safe_load((EXAMPLES / "prometheus.yml").read_text())


@contextmanager
def run_prometheus(folder, config):
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(CHART / "alerts.yaml", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    prometheus = Prometheus(f"http://{address}")

    def answers():
        with suppress(OSError):
            return prometheus.get("query", query="1")

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]
    with process("prometheus", *flags, f"--web.listen-address={address}", cwd=folder):
        wait_for("Prometheus to start", answers)
        yield prometheus
